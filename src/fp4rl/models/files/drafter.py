"""The file in which a fitted drafter travels with its model."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models.files.tensors import read_versioned

# It is a safetensors file. Under that suffix, serving engines would take it for weights.
DRAFTER_FILE = "fp4rl_drafter.tensors"
_VERSION = "1"
_FIX = "Delete the file: the model samples the same tokens without it."


def find_drafter(folder: Path) -> Path | None:
    path = folder / DRAFTER_FILE
    return path if path.exists() else None


def write_drafter(folder: Path, state: Mapping[str, Tensor], updates: int) -> None:
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
    metadata = {"format_version": _VERSION, "updates": str(updates)}
    (folder / DRAFTER_FILE).write_bytes(safetensors.torch.save(tensors, metadata))


def read_drafter(path: Path, state: Mapping[str, Tensor]) -> int:
    """Writes into `state`, and returns how many updates it has had."""
    stored, metadata = read_versioned(path, "drafter", _VERSION, _FIX)
    try:
        updates = int(metadata.get("updates", 0))
    except ValueError as error:
        raise UsageError(f"the drafter in {path} is damaged ({error}). {_FIX}") from None
    if any(name not in stored or stored[name].shape != tensor.shape for name, tensor in state.items()):
        raise UsageError(f"the drafter in {path} belongs to another model. {_FIX}")
    for name, tensor in state.items():
        tensor.copy_(stored[name])
    return updates
