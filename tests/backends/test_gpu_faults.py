"""A GPU that cannot be used is an error that names the cure. The driver and torch's answers are played."""

import importlib.util
import sysconfig
import warnings
from types import SimpleNamespace

import pytest
import torch

from fp4rl.backends import default_device, get_backend, gpu_faults, selection
from fp4rl.backends.gpu_faults import UnusableGpuError
from fp4rl.policy.ranks.world import rank_device
from tests.support.commands import results, status

CPU, CARD = torch.device("cpu"), torch.device("cuda", 77)
SUCCESS, STUB, NO_DEVICE, MISMATCH = 0, 34, 100, 803
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update"
NO_GPUS = "No CUDA GPUs are available"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Plays a machine. `driver` is what cuInit returns, and `error` what torch raises when it starts CUDA."""

    def play(build, driver=SUCCESS, error=NO_GPUS, has_card=True, visible=None, is_counted=False):
        def load(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(cuInit=lambda _: driver)

        def start_cuda():
            if error:
                raise RuntimeError(error)

        (tmp_path / "nvidiactl").touch()
        if has_card:
            (tmp_path / "nvidia3").touch()
        monkeypatch.setattr(gpu_faults, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(gpu_faults, "ctypes", SimpleNamespace(CDLL=load))
        monkeypatch.setattr(torch.version, "cuda", "13.0" if build == "cuda" else None)
        monkeypatch.setattr(torch.version, "hip", "7.0" if build == "rocm" else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_counted or not error)
        # torch counts cards through NVML, which works with a driver of any age.
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(has_card and build != "cpu"))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: start_cuda() or 0)
        monkeypatch.setattr(torch.cuda, "init", start_cuda)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return play


@pytest.mark.parametrize(
    ("setup", "cure"),
    [
        ({"build": "cpu"}, "for CPUs only.*install a CUDA build"),
        ({"build": "rocm"}, "for AMD's ROCm.*install a CUDA build"),
        ({"build": "cuda", "error": TOO_OLD}, r"up to 12\.8.*CUDA 13\.0.*version 580.*torch for CUDA 12"),
        ({"build": "cuda", "error": TOO_OLD, "is_counted": True}, "version 580"),
        ({"build": "cuda", "driver": MISMATCH, "error": "Error 803: a mismatch"}, "Error 803.*reboot"),
        (
            {"build": "cuda", "driver": NO_DEVICE, "visible": "7"},
            "CUDA_VISIBLE_DEVICES is '7'.*nvidia-smi -L",
        ),
    ],
)
def test_a_card_that_torch_cannot_use_is_an_error_unless_the_cpu_is_chosen(machine, setup, cure):
    machine(**setup)
    for name in ("auto", "cuda", "cuda:0"):
        with pytest.raises(UnusableGpuError, match=f"{cure}.*--device cpu"):
            default_device(name)
    assert default_device("cpu") == CPU


@pytest.mark.parametrize("build", ["cpu", "cuda", "rocm"])
@pytest.mark.parametrize(
    "setup",
    [
        {"driver": None, "has_card": False},
        {"driver": STUB, "has_card": False},
        {"driver": MISMATCH, "has_card": False},
        {"driver": NO_DEVICE, "has_card": False, "visible": "0"},
        # A cluster's job that was given none of the machine's cards.
        {"driver": NO_DEVICE},
        {"visible": ""},
        {"visible": "-1"},
    ],
)
def test_without_a_card_to_use_auto_is_the_cpu_and_quiet(machine, build, setup):
    machine(build, **setup)
    with warnings.catch_warnings(action="error"):
        assert default_device() == CPU


def test_a_torch_that_works_is_believed_whatever_else_is_seen(machine):
    machine("cuda", driver=None, error=None)
    assert default_device() == default_device("cuda") == torch.device("cuda", 0)


def test_amds_card_beside_nvidias_can_be_asked_for(machine):
    machine("rocm", error=None)
    with pytest.raises(UnusableGpuError, match="ROCm"):
        default_device()
    assert default_device("cuda") == torch.device("cuda", 0)


def test_a_rank_does_not_take_the_cpu_either(machine, monkeypatch):
    machine("cuda", error=TOO_OLD)
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UnusableGpuError, match="Update the driver"):
        default_device(rank_device("auto"))


def test_a_command_stops_in_one_line_before_it_writes(machine, tmp_path, capsys):
    machine("cpu")
    assert status("warmstart", "--data", "arithmetic", "--out", tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "install a CUDA build" in line and not (tmp_path / "out").exists()


def test_the_demo_chooses_the_cpu_beside_a_card_that_torch_cannot_use(machine, tmp_path):
    from fp4rl.experiments.demo import DemoConfig

    machine("cpu")
    demo = DemoConfig(out=str(tmp_path / "demo"))
    assert demo.warm_start().hardware()[0] == demo.training().hardware()[0] == CPU


def test_doctor_reports_the_fault_and_checks_the_cpu(machine, tmp_path, capsys, monkeypatch):
    machine("cpu")
    monkeypatch.setattr("fp4rl.cli.doctor.recipe_names", lambda: ["bf16"])
    report = results(tmp_path, "doctor", expected=1)
    assert "install a CUDA build" in report["gpu_fault"] and report["recipes"][0]["fault"] is None
    assert "FAILED: this machine has an NVIDIA GPU" in capsys.readouterr().out


@pytest.fixture
def h100(monkeypatch, tmp_path):
    """A pretended card, for which the installed Triton really tries to build its C module."""
    pytest.importorskip("triton")
    from triton.backends.nvidia import driver as nvidia
    from triton.runtime import driver

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(nvidia.CudaDriver, "is_active", staticmethod(lambda: True))
    monkeypatch.setattr(driver, "_default", None)
    monkeypatch.setattr(driver, "_active", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(selection, "_start", selection._start.__wrapped__)
    return driver


def assert_only_the_reference_starts(cure):
    for name in ("auto", "hopper", "portable"):
        with pytest.raises(UnusableGpuError, match=f"{cure}.*--backend reference"):
            get_backend.__wrapped__(name, CARD)
    assert get_backend.__wrapped__("reference", CARD).name == "reference"


def test_no_triton(h100, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert_only_the_reference_starts("not installed. Reinstall")


def test_no_c_compiler(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_only_the_reference_starts("no C compiler. Install gcc")


def test_a_compiler_that_is_named_but_absent(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    assert_only_the_reference_starts("CC is .*which is no program")


def test_no_python_headers(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert_only_the_reference_starts(r"no Python\.h in .*apt install python3\.\d+-dev")


def test_another_failure_of_triton_is_quoted(h100, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert_only_the_reference_starts("does not start .CalledProcessError")


def test_a_triton_that_starts_needs_no_compiler(h100, monkeypatch, tmp_path):
    """As in an image that ships Triton's cache."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(h100, "_active", SimpleNamespace(get_current_device=lambda: 0))
    monkeypatch.setattr("triton.__version__", "3.6.0")
    assert get_backend.__wrapped__("auto", CARD).name == "hopper"


def test_doctor_reports_a_fault_of_triton(tmp_path, monkeypatch):
    def refuse(*_):
        raise UnusableGpuError("no C compiler")

    monkeypatch.setattr("fp4rl.cli.doctor.get_backend", refuse)
    monkeypatch.setattr("fp4rl.cli.doctor.recipe_names", lambda: ["bf16"])
    report = results(tmp_path, "doctor", "--device", "cpu", expected=1)
    assert report["gpu_fault"] == "no C compiler" and report["recipes"][0]["backend"] == "reference"


@pytest.mark.gpu
def test_a_real_card_raises_no_alarm():
    assert default_device().type == "cuda"
    gpu_faults.require_working_triton()
