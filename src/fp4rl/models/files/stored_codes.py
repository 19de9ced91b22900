"""Holding an NVFP4 checkpoint's own codes. Quantizing its decoded weights again could choose other scales."""

from dataclasses import replace

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.formats.elements import E4M3, E4M3_MAX
from fp4rl.formats.scale_rules import FP8_EXACT_SCALES
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.naming import pieces
from fp4rl.models.files.nvfp4 import FP8_EXACT_LIFT, NVFP4Reader, Places
from fp4rl.models.files.schemes import Scheme
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Operand, Recipe, get_recipe

_NEAREST = get_recipe("nvfp4").weight
_FP8_BY_ROW = get_recipe("fp8").replace(
    name="fp8-by-row",
    weight=Operand("fp8", outer="row"),
    # A row's scale runs along the backward product's sum, so the forward's values cannot be reused.
    dgrad_weight=Operand("fp8"),
)


def _places(config: ModelConfig, layer: str, reader: NVFP4Reader) -> Places:
    return {piece.name: piece.place for piece in pieces(config, f"{layer}.weight", reader.files)}


def _fp8_scale(config: ModelConfig, layer: str, reader: NVFP4Reader) -> Tensor | None:
    """As an operand holds it: one for each matrix if its rows agree. None unless our kernels can run it in W8A8."""
    places = _places(config, layer, reader)
    if Scheme.W8A8 not in reader.stated.schemes or not places.keys() <= reader.in_fp8.keys():
        return None
    linear = config.projections[layer]
    experts = (linear.experts,) if linear.experts else ()
    scale = reader.fp8_row_scales(places, (*experts, linear.outputs, linear.inputs))
    if scale is None or (scale != scale[..., :1]).any():
        return scale
    return scale[..., :1].contiguous()


def recipe_as_stored(config: ModelConfig, layer: str, reader: NVFP4Reader) -> Recipe:
    """The one that computes a projection as the file has it. Other FP8 layers are decoded, and run in BF16."""
    places = _places(config, layer, reader)
    if places.keys() <= reader.quantized.keys():
        return get_recipe("nvfp4" if any(map(reader.has_static_inputs, places)) else "nvfp4-w4a16")
    scale = _fp8_scale(config, layer, reader)
    if scale is None:
        return get_recipe("bf16")
    return get_recipe("fp8") if scale.shape[-1] == 1 else _FP8_BY_ROW


def layers_to_keep(model: Decoder, reader: NVFP4Reader, whatever_the_rule: bool) -> list[str]:
    """Those whose recipe would choose scales as the file did, and if asked all that are 4-bit on both sides."""
    kept = []
    for name, layer in model.projections().items():
        weight = layer.recipe.weight
        stored = recipe_as_stored(model.config, name, reader).weight
        is_alike = weight == stored or (whatever_the_rule and weight.format == stored.format == "nvfp4")
        if is_alike and weight.format != "bf16":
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


def _stored_fp8(model: Decoder, name: str, layer: QuantizedLayer, reader: NVFP4Reader) -> Quantized:
    codes = reader.fp8_codes(_places(model.config, name, reader), layer.weight.shape).to(model.device)
    scale = _fp8_scale(model.config, name, reader)
    assert scale is not None
    scale = scale.to(model.device)
    return Quantized(
        codes if model.backend.expands_to_e4m3 else codes.bfloat16(), scale, amax=scale * E4M3_MAX
    )


def _stored_nvfp4(model: Decoder, name: str, layer: QuantizedLayer, reader: NVFP4Reader) -> Quantized:
    """If the file's scales do not suit the layer's recipe, the layer gets one that they suit."""
    parts = reader.fused(_places(model.config, name, reader), layer.weight.shape)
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
    return stored


def hold_stored_codes(model: Decoder, name: str, reader: NVFP4Reader, static_scales: bool) -> None:
    layer = model.get_submodule(name)
    assert isinstance(layer, QuantizedLayer)
    read = _stored_fp8 if layer.recipe.weight.format == "fp8" else _stored_nvfp4
    # Before the store is looked up, since reading may replace it.
    stored = read(model, name, layer, reader)
    layer.store.hold(stored)
    layer.weight.requires_grad_(False)

    names = list(_places(model.config, name, reader))
    rounds_inputs = layer.recipe.activation.format == layer.recipe.weight.format
    if static_scales and rounds_inputs and any(map(reader.has_static_inputs, names)):
        layer.store.input_amax = reader.input_amax(names).to(model.device)
