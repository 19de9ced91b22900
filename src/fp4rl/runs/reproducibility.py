"""What it takes to repeat a run: seeded randomness, and a record of the software and hardware."""

import contextlib
import hashlib
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from fp4rl.version import __version__


@contextlib.contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Stochastic rounding draws from torch's CPU generator. Seeded like this, it has no state to save."""
    with torch.random.fork_rng(devices=[]):
        digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
        yield


def versions() -> dict[str, str]:
    found = {"fp4rl": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
