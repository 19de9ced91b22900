"""Naming the frozen model under an adapter by what its files hold."""

from pathlib import Path
from typing import NamedTuple

from fp4rl.models.checksums import checksums

_DECIDING_FILES = ("model*.safetensors", "config.json", "hf_quant_config.json", "fp4rl_calibration.tensors")


class Base(NamedTuple):
    name: str
    """A hub id, or a path. A relative one starts at the adapter's folder."""
    folder: Path
    files: dict[str, str]
    """The SHA-256 of each file that decides its outputs."""


def identify(name: str, folder: Path) -> Base:
    paths = (path for pattern in _DECIDING_FILES for path in sorted(folder.glob(pattern)))
    return Base(name, folder, checksums(folder, paths))


def difference(now: dict[str, str], before: dict[str, str]) -> str | None:
    name = next((name for name in sorted({*now, *before}) if now.get(name) != before.get(name)), None)
    return name and f"{name} {'is missing' if name not in now else 'differs' if name in before else 'is new'}"
