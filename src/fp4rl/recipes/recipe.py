"""A recipe: the operands of a linear layer's three products, and which layers get them."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, get_args

from fp4rl.errors import UsageError, require, require_choice, require_setting
from fp4rl.recipes.operand import BF16, Operand

CacheFormat = Literal["bf16", "fp8", "nvfp4"]

NON_MLP = "non_mlp"
"""In overrides, this stands for every layer outside the MLPs and experts, whatever a model calls them."""

OPERAND_FIELDS = (
    "activation",
    "weight",
    "dgrad_gradient",
    "dgrad_weight",
    "wgrad_gradient",
    "wgrad_activation",
)


@dataclass(frozen=True)
class Recipe:
    """With y = x·Wᵀ, the input gradient (dgrad) is dy·W and the weight gradient (wgrad) is dyᵀ·x."""

    name: str
    activation: Operand = BF16
    weight: Operand = BF16
    dgrad_gradient: Operand = BF16
    dgrad_weight: Operand = BF16
    wgrad_gradient: Operand = BF16
    wgrad_activation: Operand = BF16
    kv_cache: CacheFormat = "bf16"
    bf16_first: int = 0
    """Keep this many of the first decoder layers in BF16."""
    bf16_last: int = 0
    bf16_attention: bool = False
    overrides: tuple[tuple[str, "Recipe"], ...] = ()
    """(pattern, recipe) pairs. The first shell-style pattern that matches a layer's name decides.
    `non_mlp` yields to all other patterns, and to the three `bf16_` fields."""
    description: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        require_setting(self, "name", isinstance(self.name, str) and bool(self.name), "be a non-empty string")
        require_choice("kv_cache", self.kv_cache, get_args(CacheFormat))
        for field in ("bf16_first", "bf16_last"):
            count = getattr(self, field)
            require(type(count) is int and count >= 0, field, count, "be a whole number of layers")
        require_setting(self, "bf16_attention", type(self.bf16_attention) is bool, "be true or false")
        for field in OPERAND_FIELDS:
            self._check_operand(field, getattr(self, field))
        if self.wgrad_gradient.hadamard != self.wgrad_activation.hadamard:
            raise UsageError(
                "hadamard is set on one operand of the weight gradient, but the rotation only cancels "
                "if both wgrad_gradient and wgrad_activation have it."
            )
        self._check_reuse()

    def _check_operand(self, field: str, operand: Operand) -> None:
        require(isinstance(operand, Operand), field, operand, "be an Operand")
        if operand.hadamard and not field.startswith("wgrad"):
            raise UsageError(
                f"{field}.hadamard is true, but only the weight gradient's operands are rotated."
            )
        if operand.source != "dequantized" and field not in ("dgrad_weight", "wgrad_activation"):
            raise UsageError(
                f"{field}.source is {operand.source!r}, but only dgrad_weight and wgrad_activation have a source."
            )
        if operand.block == "16x16" and field not in ("weight", "dgrad_weight"):
            raise UsageError(f"{field}.block is '16x16', but only weights have tiles. Use '1x16'.")

    def _check_reuse(self) -> None:
        for field, forward in (("dgrad_weight", self.weight), ("wgrad_activation", self.activation)):
            backward = getattr(self, field)
            if backward.source == "reused" and (not forward.fits_e4m3 or backward.hadamard):
                raise UsageError(
                    f"{field}.source is 'reused', but that needs unrotated E4M3 values, and the forward's "
                    f"operand is {forward.describe()}. Use source 'dequantized', or scales 'fp8_exact'."
                )
        if self.dgrad_weight.source == "reused":
            outer = self.weight.outer
            require(outer == "tensor", "weight.outer", outer, "be 'tensor' when dgrad_weight is reused")

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def operands(self) -> dict[str, Operand]:
        return {field: getattr(self, field) for field in OPERAND_FIELDS}

    @property
    def parts(self) -> list["Recipe"]:
        """Itself, and those that its overrides give to some layers."""
        return [self, *(part for _, part in self.overrides)]

    @property
    def is_stochastic(self) -> bool:
        return any(operand.rounding == "stochastic" for operand in self.operands.values())

    @property
    def obstacle_to_exactness(self) -> str | None:
        """Why a token's result would depend on more than its own prefix, or None if it would not."""
        if self.activation.rounding == "stochastic":
            return "its activations are rounded stochastically"
        if not self.activation.rows_are_independent:
            return (
                "its activations share one scale per tensor, so other tokens in a batch are a source of gap"
            )
        return next(filter(None, (recipe.obstacle_to_exactness for _, recipe in self.overrides)), None)

    def check_shape(self, layer: str, in_features: int, out_features: int) -> None:
        """Refuse a layer whose sizes do not divide into this recipe's blocks."""
        tiled = "16x16" in (self.weight.block, self.dgrad_weight.block)
        summed_over = {
            "in_features": (in_features, self.activation, self.weight),
            "out_features": (out_features, self.dgrad_gradient, self.dgrad_weight),
        }
        for field, (size, left, right) in summed_over.items():
            multiple = max(left.multiple, right.multiple, 16 if tiled else 1)
            if size % multiple or size <= 0:
                raise UsageError(
                    f"{layer} has {field} = {size}, but recipe {self.name!r} needs a positive multiple of "
                    f"{multiple}. Change the width, or keep this layer in BF16 with an override."
                )
