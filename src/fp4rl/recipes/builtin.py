"""The recipes that ship with the package."""

from dataclasses import replace
from typing import Any

from fp4rl.recipes.operand import Operand
from fp4rl.recipes.recipe import NON_MLP, Recipe

_FP4_TENSOR = Operand("nvfp4", outer="tensor")
_FP4_TOKEN = Operand("nvfp4", outer="row")
_FP4_TILES = Operand("nvfp4", block="16x16")
_FP8_TENSOR = Operand("fp8", outer="tensor")
_FP8_TOKEN = Operand("fp8", outer="row")
_MXFP8 = Operand("mxfp8")
_HOPPER_WEIGHT = replace(_FP4_TENSOR, scales="fp8_exact")
_HOPPER_ACTIVATION = replace(_FP4_TOKEN, scales="fp8_exact")

_FP8_BACKWARD: dict[str, Any] = {
    "dgrad_gradient": _FP8_TOKEN,
    "dgrad_weight": Operand("fp8", source="reused"),
    "wgrad_gradient": _FP8_TENSOR,
    "wgrad_activation": Operand("fp8", source="reused"),
}
_FP8_BACKWARD_AND_CACHE: dict[str, Any] = _FP8_BACKWARD | {"kv_cache": "fp8"}
_W8A8 = Recipe(
    "fp8",
    _FP8_TOKEN,
    _FP8_TENSOR,
    **_FP8_BACKWARD_AND_CACHE,
    description="W8A8: the control that shows what 4 bits add",
)

BUILTIN_RECIPES = (
    Recipe("bf16", description="No quantization"),
    _W8A8,
    Recipe("nvfp4", _FP4_TOKEN, _FP4_TENSOR, description="W4A4 with nearest scales"),
    Recipe(
        "nvfp4-mixed",
        _FP4_TOKEN,
        _FP4_TENSOR,
        overrides=((NON_MLP, _W8A8),),
        description="W4A4 on MLPs and experts, and FP8 on the other projections",
    ),
    Recipe("nvfp4-w4a16", weight=_FP4_TENSOR, description="4-bit weights, BF16 activations"),
    Recipe("nvfp4-w4a8", _MXFP8, _FP4_TENSOR, description="4-bit weights, MXFP8 activations"),
    Recipe(
        "nvfp4-4over6",
        replace(_FP4_TOKEN, scales="four_over_six"),
        replace(_FP4_TENSOR, scales="four_over_six"),
        description="W4A4 with four-over-six scales",
    ),
    Recipe(
        "nvfp4-mxfp8-backward",
        _FP4_TOKEN,
        _FP4_TENSOR,
        dgrad_gradient=_MXFP8,
        dgrad_weight=_MXFP8,
        wgrad_gradient=_MXFP8,
        wgrad_activation=_MXFP8,
        description="W4A4 with an MXFP8 backward pass",
    ),
    Recipe(
        "nvfp4-block",
        _FP4_TENSOR,
        _FP4_TILES,
        dgrad_gradient=replace(_FP4_TENSOR, rounding="stochastic"),
        # A tile decodes the same transposed, so this gives the forward's values again.
        dgrad_weight=replace(_FP4_TILES, source="original"),
        wgrad_gradient=replace(_FP4_TENSOR, rounding="stochastic", hadamard=True),
        wgrad_activation=replace(_FP4_TENSOR, hadamard=True, source="original"),
        description="Transformer Engine's pretraining recipe; cannot be exact",
    ),
    Recipe("nvfp4-hopper", _HOPPER_ACTIVATION, _HOPPER_WEIGHT, description="W4A4 on FP8 tensor cores"),
    Recipe(
        "nvfp4-hopper-fast",
        _HOPPER_ACTIVATION,
        _HOPPER_WEIGHT,
        **_FP8_BACKWARD_AND_CACHE,
        description="W4A4 on FP8 tensor cores, with an FP8 backward pass and cache",
    ),
    Recipe(
        "nvfp4-hopper-w4a8",
        _FP8_TOKEN,
        _HOPPER_WEIGHT,
        **_FP8_BACKWARD_AND_CACHE,
        description="4-bit weights and FP8 activations on FP8 tensor cores",
    ),
    Recipe(
        "nvfp4-hopper-kv4",
        _FP8_TOKEN,
        _HOPPER_WEIGHT,
        **_FP8_BACKWARD,
        kv_cache="nvfp4",
        description="4-bit weights and cache, and FP8 activations",
    ),
)
