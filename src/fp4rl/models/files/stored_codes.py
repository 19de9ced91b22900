"""Holding an NVFP4 checkpoint's own codes. Quantizing its decoded weights again could choose other scales."""

from dataclasses import replace

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.formats.elements import E4M3
from fp4rl.formats.scale_rules import FP8_EXACT_SCALES
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.naming import pieces
from fp4rl.models.files.nvfp4 import FP8_EXACT_LIFT, NVFP4Reader
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Recipe, get_recipe

_NEAREST = get_recipe("nvfp4").weight


def _places(config: ModelConfig, layer: str, reader: NVFP4Reader) -> dict[str, tuple[int | slice, ...]]:
    return dict(pieces(config, f"{layer}.weight", reader.files))


def is_stored_in_nvfp4(config: ModelConfig, layer: str, reader: NVFP4Reader) -> bool:
    return all(name in reader.quantized for name in _places(config, layer, reader))


def layers_to_keep(model: Decoder, reader: NVFP4Reader, whatever_the_rule: bool) -> list[str]:
    """Those whose recipe would choose scales as the file did, or else all that are 4-bit on both sides."""
    kept = []
    for name, layer in model.quantized_layers():
        weight = layer.recipe.weight
        may_keep = weight.format == "nvfp4" if whatever_the_rule else weight == _NEAREST
        if may_keep and is_stored_in_nvfp4(model.config, name, reader):
            kept.append(name)
    return kept


def _for_fp8_cores(stored: Quantized) -> Quantized | None:
    """The same numbers with FP8-exact block scales, if the file's are such, as ours are before their lift."""
    if stored.amax is None:
        return None
    assert stored.block_scales is not None and stored.scale is not None
    used = torch.bincount(stored.block_scales.view(torch.uint8).flatten(), minlength=256).cpu() > 0
    scales: Tensor = torch.arange(256, dtype=torch.uint8).view(E4M3).float()[used]
    for lift in (1.0, FP8_EXACT_LIFT):
        if set((scales / lift).tolist()) <= {0.0, *FP8_EXACT_SCALES}:
            scale = stored.scale * lift
            lowered = (stored.block_scales.float() / lift).to(E4M3)
            amax = scale * replace(_NEAREST, scales="fp8_exact").peak
            return stored._replace(scale=scale, block_scales=lowered, amax=amax)
    return None


def _on_bf16_cores(recipe: Recipe) -> Recipe:
    backward = recipe.dgrad_weight
    if backward.source == "reused":
        backward = replace(backward, source="dequantized")
    return recipe.replace(weight=_NEAREST, dgrad_weight=backward)


def hold_stored_codes(model: Decoder, name: str, reader: NVFP4Reader, static_scales: bool) -> None:
    layer = model.get_submodule(name)
    places = _places(model.config, name, reader)
    assert isinstance(layer, QuantizedLayer)
    parts = reader.fused(places, layer.weight.shape)
    stored = Quantized(*(part if part is None or part.is_meta else part.to(model.device) for part in parts))
    exact = _for_fp8_cores(stored) if layer.recipe.weight.fits_e4m3 else None
    if exact is not None:
        stored = exact._replace(values=exact.expanded.to(E4M3)) if model.backend.expands_to_e4m3 else exact
    elif layer.recipe.weight != _NEAREST:
        if layer.recipe.weight.fits_e4m3 and layer.recipe.activation.fits_e4m3:
            model.lost_fp8_cores += 1
        layer.configure(_on_bf16_cores(layer.recipe), model.backend, name)
    if layer.store.forms != "packed":
        stored = stored._replace(values=model.backend.expand(stored))
    layer.store.hold(stored)
    layer.weight.requires_grad_(False)
    if static_scales and reader.quantizes_inputs:
        layer.store.input_amax = reader.input_amax(list(places)).to(model.device)
