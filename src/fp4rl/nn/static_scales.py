"""Outer scales that a checkpoint holds exactly, whether it stores them or their inverses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.formats.elements import divide
from fp4rl.formats.scale_rules import SCALE_RULES
from fp4rl.recipes import Operand, Recipe

_INPUT_PEAK = SCALE_RULES["nearest"].peak
_LEAST_SCALE = 2.0**-64
# Under each rule's peak, any run of this many FP32 numbers holds one that survives both dialects.
_CANDIDATES = 512


def _obstacle_in_layer(recipe: Recipe, is_beside_nvfp4: bool) -> str | None:
    activation, weight = recipe.activation, recipe.weight
    if is_beside_nvfp4 and activation.format == weight.format == "fp8":
        if weight.outer == "tensor":
            return None
        return (
            f"its weights are {weight.describe()}, but engines pair a static scale with one for each matrix"
        )
    if activation not in (Operand("nvfp4", "row"), Operand("nvfp4", "tensor")):
        return f"its activations are {activation.describe()}, but engines round them to NVFP4 with nearest scales"
    if (weight.format, weight.outer, weight.rounding) != ("nvfp4", "tensor", "nearest"):
        return f"its weights are {weight.describe()}, but engines hold fixed NVFP4 codes with one outer scale"
    return None


def obstacle_to_static_scales(recipes: Sequence[Recipe]) -> str | None:
    """Why a serving engine could not repeat the forward products of a model's quantized layers, or None."""
    has_nvfp4 = any(recipe.weight.format == "nvfp4" for recipe in recipes)
    return next(filter(None, (_obstacle_in_layer(recipe, has_nvfp4) for recipe in recipes)), None)


def covering_amax(largest: Tensor) -> Tensor:
    """The least maximum at or above `largest` whose outer scale is a power of two.

    Such a scale has an exact inverse. Changing it moves no block's grid: only what clips and what underflows.
    An FP8 layer's scale is then six times a power of two, which both dialects store as it is.
    """
    bits = divide(largest, _INPUT_PEAK).clamp_(min=_LEAST_SCALE).view(torch.int32)
    return ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32) * _INPUT_PEAK


def make_invertible(weight: Quantized, peak: float) -> None:
    """Raises the outer scale in place, by less than 2^-14 of itself, to one that an export gives back exactly.

    A power of two would do too, but would round a prepared model's weights anew. This keeps every code.
    """
    scale = weight.scale
    if scale is None or weight.amax is None:
        return
    steps = torch.arange(_CANDIDATES, dtype=torch.int32, device=scale.device)
    candidates = (scale.view(torch.int32).unsqueeze(-1) + steps).view(torch.float32)
    maxima = candidates * peak
    survives = (maxima * (1 / peak) == candidates) & (divide(1.0, divide(peak, maxima)) == candidates)
    # Zero and NaN have no survivor, and stay.
    first = survives.to(torch.uint8).argmax(-1, keepdim=True)
    scale.copy_(candidates.gather(-1, first).squeeze(-1))
    weight.amax.copy_(scale * peak)
