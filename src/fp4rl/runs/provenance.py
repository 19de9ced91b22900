"""The software and hardware that a stored result was made with."""

import contextlib
import platform
from importlib import metadata

import torch

import fp4rl


def versions() -> dict[str, str]:
    found = {"fp4rl": fp4rl.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware_name(device: torch.device) -> str:
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_name(device) if is_gpu else f"CPU, {torch.get_num_threads()} threads"
