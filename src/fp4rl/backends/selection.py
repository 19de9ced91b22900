"""Choosing a backend for a device."""

import functools
import importlib.util
from typing import get_args

import torch

from fp4rl.backends.protocol import Backend, BackendName
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.errors import UsageError, require, require_choice


def default_device(name: str = "auto") -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N"."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    require(
        kind in ("cpu", "cuda") and (not index or index.isdigit()), "device", name, "be auto, cpu or cuda[:N]"
    )
    if kind == "cpu":
        return torch.device("cpu")
    cards = torch.cuda.device_count()
    require(int(index or 0) < cards, "device", name, f"exist, and torch sees {cards} GPUs. Use --device cpu")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def obstacle(name: str, device: torch.device) -> str | None:
    """What this machine lacks for a backend, or None if it can run."""
    if name == "reference":
        return None
    major, card = {"hopper": (9, "an H100 or H200"), "blackwell": (10, "a B200 or B300 for native FP4")}[name]
    if device.type != "cuda":
        return f"it needs {card}, and the device is {device.type}"
    if torch.cuda.get_device_capability(device)[0] != major:
        return f"it needs {card}, and the device is {torch.cuda.get_device_name(device)}"
    if importlib.util.find_spec("triton") is None:
        return "it needs Triton, which is not installed"
    return None


@functools.cache
def get_backend(name: BackendName, device: torch.device, exact: bool = True) -> Backend:
    """`auto` is `hopper` where that can run and `reference` elsewhere. `blackwell` is never automatic."""
    require_choice("backend", name, get_args(BackendName))
    if name == "auto":
        name = "reference" if obstacle("hopper", device) else "hopper"
    if reason := obstacle(name, device):
        raise UsageError(
            f"backend is {name!r}, but {reason}. Use backend 'auto', which emulates FP4 anywhere."
        )
    if name == "hopper":
        from fp4rl.backends.hopper import HopperBackend

        return HopperBackend(exact)
    if name == "blackwell":
        from fp4rl.backends.blackwell import start_blackwell

        return start_blackwell(device, exact)
    return ReferenceBackend(exact)


def layer_backend(name: BackendName, device: torch.device) -> Backend:
    """For a layer used on its own: exact wherever the backend can be."""
    return get_backend(name, device, name != "blackwell")
