"""How one operand of one matrix product is quantized."""

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

from fp4rl.errors import UsageError, require, require_choice, require_setting
from fp4rl.formats.elements import E4M3_MAX
from fp4rl.formats.mxfp8 import MX_BLOCK
from fp4rl.formats.nvfp4 import Block
from fp4rl.formats.outer_scale import Outer
from fp4rl.formats.scale_rules import BLOCK, SCALE_RULES, Scales

Format = Literal["bf16", "fp8", "mxfp8", "nvfp4"]
Rounding = Literal["nearest", "stochastic"]
Source = Literal["dequantized", "original", "reused"]


@dataclass(frozen=True)
class Operand:
    """Blocks run along the dimension that the product sums over; a "row" is everything along it."""

    format: Format = "bf16"
    outer: Outer = "tensor"
    """What shares one FP32 scale, in `fp8` and `nvfp4`."""
    block: Block = "1x16"
    scales: Scales = "nearest"
    rounding: Rounding = "nearest"
    hadamard: bool = False
    """Rotate runs of 16 tokens first. For both operands of the weight gradient, or for neither."""
    source: Source = "dequantized"
    """Where a backward product gets its weight or activation: by decoding the forward's operand, from
    the unquantized original, or (`reused`) by reading the forward's E4M3 values as they are."""

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            require_choice(field, getattr(self, field), choices)
        require_setting(self, "hadamard", isinstance(self.hadamard, bool), "be true or false")
        for field in ("block", "scales", "rounding"):
            value, default = getattr(self, field), getattr(Operand, field)
            holds = self.format == "nvfp4" or value == default
            require(holds, field, value, f"be {default!r} for {self.format}: only nvfp4 has that choice")
        if self.block == "16x16" and self.outer == "row":
            raise UsageError("outer is 'row', but a 16x16 block spans rows. Use outer='tensor'.")
        if self.source == "reused":
            require_setting(self, "format", self.format == "fp8", "be 'fp8' when source is 'reused'")

    @property
    def has_outer_scale(self) -> bool:
        return self.format in ("fp8", "nvfp4")

    @property
    def peak(self) -> float:
        """The value that the outer maximum is scaled to."""
        return SCALE_RULES[self.scales].peak if self.format == "nvfp4" else E4M3_MAX

    @property
    def fits_e4m3(self) -> bool:
        """Whether every value, before the outer scale, is an E4M3 number."""
        return self.format == "fp8" or self.scales == "fp8_exact"

    @property
    def multiple(self) -> int:
        """What the summed dimension must be a multiple of."""
        return {"bf16": 1, "fp8": BLOCK, "nvfp4": BLOCK, "mxfp8": MX_BLOCK}[self.format]

    @property
    def rows_are_independent(self) -> bool:
        """Whether a row's bytes depend on that row alone."""
        return (self.outer == "row" or not self.has_outer_scale) and self.rounding == "nearest"

    def describe(self) -> str:
        if self.source == "reused":
            return "the forward's E4M3 values"
        details = [
            f"per {self.outer}" if self.has_outer_scale else "",
            "16x16 blocks" if self.block == "16x16" else "",
            f"{self.scales} scales" if self.format == "nvfp4" else "",
            "stochastic rounding" if self.rounding == "stochastic" else "",
            "Hadamard" if self.hadamard else "",
            "from the original" if self.source == "original" else "",
        ]
        return ", ".join(filter(None, [self.format.upper(), *details]))


_CHOICES = {name: get_args(kind) for name, kind in get_type_hints(Operand).items() if get_args(kind)}

BF16 = Operand()
