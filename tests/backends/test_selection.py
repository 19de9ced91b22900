"""Which backend a card gets, what it says, and the check before it starts."""

import warnings

import pytest
import torch

from fp4rl.backends import get_backend, selection, start_check
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.recipes import get_recipe

CPU, ABSENT = torch.device("cpu"), torch.device("cuda", 77)


@pytest.fixture
def start_on(monkeypatch):
    """Starts a backend on a pretended card. Returns it, its warnings, and whether it was checked."""
    triton = pytest.importorskip("triton")

    def start(capability, name="auto", version="3.6.0"):
        checked = []
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a pretended card")
        monkeypatch.setattr(triton, "__version__", version)
        monkeypatch.setattr(selection, "require_working_triton", lambda: None)
        monkeypatch.setattr(start_check, "_run_checks", lambda backend, _: checked.append(backend))
        monkeypatch.setattr(selection, "_start", selection._start.__wrapped__)
        with warnings.catch_warnings(record=True, action="always") as caught:
            backend = get_backend.__wrapped__(name, ABSENT)
        return backend, " ".join(str(warning.message) for warning in caught), checked == [backend]

    return start


@pytest.mark.parametrize(
    ("capability", "arithmetic"),
    [
        ((8, 0), "on BF16 tensor cores;"),
        ((8, 6), "on BF16 tensor cores;"),
        ((8, 9), "on FP8 tensor cores;"),
        ((10, 0), "FP16 ones in this backend's own"),
        ((12, 0), "on FP8 tensor cores;"),
    ],
)
def test_other_cards_get_the_portable_backend_with_a_warning_and_a_check(start_on, capability, arithmetic):
    backend, said, checked = start_on(capability)
    assert backend.name == "portable" and backend.exact and checked and "never on a card like this" in said
    line = backend.arithmetic(get_recipe("nvfp4-hopper"))
    assert arithmetic in line and "emulated" in line and "never on a card" in line


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1", "3.8.0", "3.60.0"])
def test_hopper_checks_itself_only_under_an_untested_triton(start_on, version):
    backend, said, checked = start_on((9, 0), version=version)
    assert backend.name == "hopper" and checked == bool(said) == (version in ("3.7.1", "3.60.0"))
    assert not said or f"3.6 and 3.8, but never with Triton {version}" in said


@pytest.mark.parametrize("lack", ["an old card", "ROCm"])
def test_a_gpu_that_has_no_kernels_gets_the_reference_and_is_told_the_cost(start_on, monkeypatch, lack):
    if lack == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    backend, said, _ = start_on((7, 5) if lack == "an old card" else (9, 0))
    assert backend.name == "reference" and "too slow" in said and "A100" in said and "RTX" in said
    assert "a pretended card" in said


def test_asking_for_it_on_a_cpu_fails_clearly():
    with pytest.raises(UsageError, match=r"backend is 'portable', but it needs an NVIDIA GPU"):
        get_backend("portable", CPU)


class WrongCodes(ReferenceBackend):
    def quantize(self, x, operand, **options):
        return ReferenceBackend.quantize(x * 1.01, operand, **options)


class SplitsFewRows(ReferenceBackend):
    def matmul(self, x, weight, dtype, bias, dispatch):
        out = super().matmul(x, weight, dtype, bias, dispatch)
        return out.nextafter(out + 1) if len(out) < 8 and dtype == torch.float32 else out


class DoesNotCompile(ReferenceBackend):
    def attend_backward(self, *_):
        raise ValueError("at 3:4:\nout of resource: shared memory")


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (WrongCodes, "its quantizers differ from the reference"),
        (SplitsFewRows, "its products depend on the rest of the batch.*--no-exact"),
        (DoesNotCompile, r"its attention kernels could not run \(ValueError: out of resource"),
    ],
)
def test_a_failed_check_is_a_clear_error(faulty, complaint, monkeypatch):
    its_own = [check for check in start_check.CHECKS if complaint.startswith(f"its {check[0]}")]
    monkeypatch.setattr(start_check, "CHECKS", its_own)
    with pytest.warns(UserWarning, match="untested"), pytest.raises(Fp4rlError, match=complaint):
        start_check.check_before_start(faulty(), CPU, "untested")


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
def test_the_kernels_pass_the_check_even_inside_a_forward_pass(kernels, device, exact):
    if not exact and device.type == "cpu":
        pytest.skip("the library's attention needs a GPU")
    kernels.exact, state = exact, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type), pytest.warns(UserWarning, match="untested"):
        start_check.check_before_start(kernels, device, "untested")
    assert torch.equal(state, torch.get_rng_state())
