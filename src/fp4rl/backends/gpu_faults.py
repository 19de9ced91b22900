"""Why a GPU that is there cannot be used, and the cure.

No fault is guessed in advance: torch or Triton must fail first, and the rest only explains that failure.
The failures have been played by stand-ins for the driver and for torch, never met on a faulty machine.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from fp4rl.backends.self_check import TESTED_TORCH
from fp4rl.errors import Fp4rlError

_DEVICE_FILES = Path("/dev")
_SUCCESS = 0
_NO_DEVICE = 100
_STUB_LIBRARY = 34
_OLDEST_DRIVERS = {"12": 525, "13": 580}
"""For each major version of CUDA."""


class UnusableGpuError(Fp4rlError):
    """The machine has a GPU, but its software cannot run on it."""


def _start_driver() -> int | None:
    """The status of NVIDIA's driver, or None without one. It obeys the limits of a container or a cluster's job."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return int(driver.cuInit(0))


def _has_nvidia_card() -> bool:
    """One that this process is meant to use."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    # An empty value, -1 or a word such as Slurm's NoDevFiles hides every card on purpose.
    if chosen is not None and not re.match(r"\s*(\d|GPU-|MIG-)", chosen):
        return False
    status = _start_driver()
    if status == _SUCCESS:
        return True
    if status in (None, _STUB_LIBRARY) or (status == _NO_DEVICE and chosen is None):
        return False
    # A driver also fails on a machine that has no card, such as a cluster's login node.
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _explain_failed_start(error: Exception) -> str:
    if found := re.search(r"too old \(found version (\d+)\)", str(error)):
        major, rest = divmod(int(found[1]), 1000)
        supported = f"{major}.{rest // 10}"
        oldest = _OLDEST_DRIVERS.get(str(torch.version.cuda).partition(".")[0])
        update = f"Update the driver to version {oldest} or later" if oldest else "Update the driver"
        return (
            f"the driver supports CUDA up to {supported}, and torch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}. {update}, or install a build of torch for CUDA {major}"
        )
    said = " ".join(str(error).split())
    if "No CUDA GPUs are available" in said:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        return (
            f"CUDA_VISIBLE_DEVICES is {chosen!r}, and CUDA finds no card. Name one that `nvidia-smi -L` lists"
        )
    return (
        f'CUDA does not start ("{said}"). Check that `nvidia-smi` works, and reboot if the driver was updated'
    )


def _torch_fault() -> str | None:
    if torch.version.hip or torch.version.cuda is None:
        if not _has_nvidia_card():
            return None
        build = "for AMD's ROCm" if torch.version.hip else "for CPUs only"
        return f"torch {torch.__version__} is built {build}. Uninstall it, and install a CUDA build of torch"
    if not torch.cuda.is_available() and not _has_nvidia_card():
        return None
    # is_available() gives no reason, and may only have counted the cards. Starting CUDA raises the reason.
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return _explain_failed_start(error)
    return None


def require_working_torch() -> None:
    """Passes on a machine without an NVIDIA card."""
    if fault := _torch_fault():
        raise UnusableGpuError(
            f"this machine has an NVIDIA GPU that torch cannot use: {fault}. To run on the CPU, use --device cpu."
        )


def _missing_build_tools() -> list[str]:
    """Looks where Triton does."""
    missing = []
    if named := os.environ.get("CC"):
        if not shutil.which(named):
            missing.append(f"CC is {named!r}, which is no program. Set it to a C compiler, or unset it")
    elif not shutil.which("gcc") and not shutil.which("clang"):
        missing.append(
            "There is no C compiler. Install gcc (on Debian or Ubuntu: apt install build-essential)"
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_paths(scheme)["include"])
    if not (headers / "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        missing.append(
            f"There is no Python.h in {headers}. Install Python's headers (on Debian or Ubuntu: apt install {package})"
        )
    return missing


def _triton_fault() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return f"it is not installed. Reinstall a CUDA build of torch with its dependencies, such as {TESTED_TORCH}"
    try:
        from triton.runtime import driver

        # Every launch begins with this call. The first builds Triton's C module, or loads it from its cache.
        driver.active.get_current_device()
    # A failed build raises anything from an AssertionError to a CalledProcessError.
    except Exception as error:
        if missing := _missing_build_tools():
            return ". ".join(["it cannot build its C module", *missing])
        said = " ".join(str(error).split())
        return f'it does not start ({type(error).__name__}: "{said}"). Mend that, or try {TESTED_TORCH}'
    return None


def require_working_triton() -> None:
    if fault := _triton_fault():
        raise UnusableGpuError(
            f"the GPU's kernels need Triton, but {fault}. To run without it, use the far slower --backend reference."
        )
