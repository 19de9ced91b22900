"""Choosing a backend for a device."""

import functools
import warnings
from typing import get_args

import torch

from fp4rl.backends.gpu_faults import require_working_torch, require_working_triton
from fp4rl.backends.protocol import Backend, BackendName
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.backends.self_check import PASSING_TRITONS
from fp4rl.backends.start_check import check_before_start
from fp4rl.errors import UsageError, require, require_choice

SUPPORTED_CARDS = "NVIDIA's A100, A10, L4, L40S, H100, H200, B200, and RTX 30, 40 and 50 series"
# For each backend, the major numbers of its compute capabilities.
_NEEDS = {
    "portable": (range(8, 100), "an NVIDIA GPU of compute capability 8.0 or later"),
    "hopper": (range(9, 10), "an H100 or H200"),
    "blackwell": (range(10, 11), "a B200 or B300 for native FP4"),
}


def default_device(name: str = "auto") -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N". "auto" is the CPU only where there is no GPU to use."""
    if name == "auto":
        require_working_torch()
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    require(
        kind in ("cpu", "cuda") and (not index or index.isdigit()), "device", name, "be auto, cpu or cuda[:N]"
    )
    if kind == "cpu":
        return torch.device("cpu")
    # A ROCm build that sees a card of AMD's may be asked for it by name.
    if not (torch.version.hip and torch.cuda.is_available()):
        require_working_torch()
    cards = torch.cuda.device_count()
    require(int(index or 0) < cards, "device", name, f"exist, and torch sees {cards} GPUs. Use --device cpu")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a backend is not for this device, or None if it is."""
    if name == "reference":
        return None
    generations, card = _NEEDS[name]
    if device.type != "cuda":
        return f"it needs {card}, and the device is {device.type}"
    # A ROCm build calls its cards "cuda" too, and numbers them in the same range.
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in generations:
        return f"it needs {card}, and the device is {torch.cuda.get_device_name(device)}"
    return None


def _automatic(device: torch.device) -> str:
    name = next(name for name in ("hopper", "portable", "reference") if not obstacle(name, device))
    if name == "reference" and device.type == "cuda":
        warnings.warn(
            f"this GPU gets the reference backend, as the portable one cannot run: {obstacle('portable', device)}. "
            "The reference emulates every kernel in PyTorch, in FP64 for exact mode, and is too slow for real runs. "
            f"There are kernels for {SUPPORTED_CARDS}",
            stacklevel=1,
        )
    return name


def _checked_with_a_new_triton(backend: Backend, device: torch.device) -> Backend:
    import triton

    if ".".join(triton.__version__.split(".")[:2]) not in PASSING_TRITONS:
        tried = f"the {backend.name} backend has run with Triton {' and '.join(PASSING_TRITONS)}"
        check_before_start(backend, device, f"{tried}, but never with Triton {triton.__version__}")
    return backend


@functools.cache
def _start(name: str, device: torch.device, exact: bool) -> Backend:
    if name != "reference":
        require_working_triton()
    if name == "hopper":
        from fp4rl.backends.hopper import HopperBackend

        return _checked_with_a_new_triton(HopperBackend(exact), device)
    if name == "portable":
        from fp4rl.backends.portable import UNTESTED, PortableBackend

        portable = PortableBackend(torch.cuda.get_device_capability(device), exact)
        if portable.has_run_on_such_a_card:
            return _checked_with_a_new_triton(portable, device)
        check_before_start(portable, device, UNTESTED)
        return portable
    if name == "blackwell":
        from fp4rl.backends.blackwell import start_blackwell

        return start_blackwell(device, exact)
    return ReferenceBackend(exact)


@functools.cache
def get_backend(name: BackendName, device: torch.device, exact: bool = True) -> Backend:
    """`auto` is the first of `hopper`, `portable` and `reference` that suits the card, never `blackwell`."""
    require_choice("backend", name, get_args(BackendName))
    if name != "auto" and (reason := obstacle(name, device)):
        raise UsageError(
            f"backend is {name!r}, but {reason}. Use backend 'auto', which emulates FP4 anywhere."
        )
    return _start(_automatic(device) if name == "auto" else name, device, exact)


def layer_backend(name: BackendName, device: torch.device) -> Backend:
    """For a layer used on its own: exact wherever the backend can be."""
    return get_backend(name, device, name != "blackwell")
