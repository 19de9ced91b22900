"""The file of input moments and key means that travels with a calibrated model."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.models.files.tensors import read_versioned
from fp4rl.models.network.decoder import Decoder

# It is a safetensors file. Under that suffix, serving engines would take it for weights.
CALIBRATION_FILE = "fp4rl_calibration.tensors"
_VERSION = "1"
_KEY_MEANS = "key_means"
_FIX = "Run `fp4rl prepare` again, or delete the file to round without calibration."


def _checksum(moments: Mapping[str, Tensor]) -> str:
    return hashlib.sha256(safetensors.torch.save(dict(moments))).hexdigest()


def write_calibration(folder: Path, model: Decoder) -> None:
    """Writes nothing for a model that is not calibrated."""
    held = model.input_moments()
    if model.key_means is not None:
        held[_KEY_MEANS] = model.key_means
    if moments := {name: tensor.to("cpu", copy=True) for name, tensor in held.items()}:
        metadata = {"format_version": _VERSION, "sha256": _checksum(moments)}
        (folder / CALIBRATION_FILE).write_bytes(safetensors.torch.save(moments, metadata))


def read_calibration(folder: Path, model: Decoder) -> None:
    """Gives the model the folder's moments, if it has any. Call this before its weights are installed."""
    path = folder / CALIBRATION_FILE
    # A link whose target is gone must not pass for a model without calibration.
    if not (path.exists() or path.is_symlink()):
        return
    moments, metadata = read_versioned(path, "calibration", _VERSION, _FIX)
    if not moments or metadata.get("sha256") != _checksum(moments):
        raise UsageError(f"the calibration in {path} is damaged: it does not match its checksum. {_FIX}")
    try:
        key_means = moments.pop(_KEY_MEANS, None)
        model.set_input_moments(moments)
        model.set_key_means(key_means)
    except UsageError as error:
        raise UsageError(f"the calibration in {path} belongs to another model: {error} {_FIX}") from None
