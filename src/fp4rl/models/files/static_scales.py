"""A decoder's static activation scales, and the file in which they travel with it."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require
from fp4rl.formats.elements import FP32_MAX
from fp4rl.json_files import read_json, write_json
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.static_scales import obstacle_to_static_scales
from fp4rl.recipes import BF16

SCALES_FILE = "fp4rl_static_scales.json"
_VERSION = 1
_FIX = "Restore it, or delete it to scale activations by token."


def scaled_layers(model: Decoder) -> dict[str, QuantizedLayer]:
    """The projections that are not left in BF16."""
    layers = model.projections().items()
    return {name: q for name, q in layers if (q.recipe.activation, q.recipe.weight) != (BF16, BF16)}


def static_amax(model: Decoder) -> dict[str, Tensor]:
    """FP32 [1] by projection. Empty for a model that scales each token."""
    held = {name: layer.store.input_amax for name, layer in model.projections().items()}
    return {name: amax for name, amax in held.items() if amax is not None}


def set_static_amax(model: Decoder, amax: Mapping[str, Tensor]) -> None:
    for name, layer in scaled_layers(model).items():
        layer.store.fix_input_amax(amax[name].to(model.device))


def write_static_scales(folder: Path, model: Decoder) -> None:
    """Writes nothing for a model without them."""
    if amax := {name: float(tensor) for name, tensor in static_amax(model).items()}:
        write_json(folder / SCALES_FILE, {"format_version": _VERSION, "input_amax": amax})


def _stored_amax(path: Path, model: Decoder) -> dict[str, Tensor]:
    stored = read_json(path)
    version = stored.get("format_version")
    amax = stored.get("input_amax")
    require(version == _VERSION, f"the format_version of {path}", version, f"be {_VERSION}. Upgrade fp4rl")
    if not amax or not isinstance(amax, dict):
        raise UsageError(f"{path} is damaged: it has no input_amax. {_FIX}")
    projections = model.projections()
    for name, value in amax.items():
        if name not in projections:
            raise UsageError(f"{path} belongs to another model: this one has no {name!r}. {_FIX}")
        if type(value) not in (int, float) or not 2.0**-100 < value <= FP32_MAX:
            raise UsageError(f"{path} is damaged: {name} has {value!r}, which is no usable maximum. {_FIX}")
    return {name: torch.tensor([float(value)], dtype=torch.float32) for name, value in amax.items()}


def read_static_scales(folder: Path, model: Decoder) -> None:
    """Gives a loaded model the folder's scales, if it has any and the model's recipe can take them."""
    path = folder / SCALES_FILE
    # A link whose target is gone must not pass for a model without scales.
    if not (path.exists() or path.is_symlink()):
        return
    amax = _stored_amax(path, model)
    layers = scaled_layers(model)
    if amax.keys() == layers.keys() and not obstacle_to_static_scales([q.recipe for q in layers.values()]):
        for layer in layers.values():
            # Those of an NVFP4 base under an adapter give way, and its weights' scales are fixed as in training.
            layer.store.input_amax = None
        set_static_amax(model, amax)
    elif any(layer.recipe.activation.format == "nvfp4" for layer in layers.values()):
        warnings.warn(
            f"the static scales in {path} are not used: they do not suit recipe {model.recipe.name!r}",
            stacklevel=2,
        )
