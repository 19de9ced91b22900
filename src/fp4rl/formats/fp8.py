"""Plain FP8: E4M3 elements under one FP32 scale for a tensor, a row or an attention head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.formats.elements import E4M3_MAX, to_e4m3
from fp4rl.formats.mxfp8 import covering_exponent, e8m0_values
from fp4rl.formats.outer_scale import Outer, along_rows, check_input, encode_scale, outer_amax

HEAD_EXPONENT_FLOOR = 127 - 40
"""A head's scale is at least 2^-40, so that its product with a softmax weight does not underflow."""


@dataclass(frozen=True)
class FP8Tensor:
    codes: Tensor
    """E4M3 [..., K]."""
    scale: Tensor
    """FP32 factor that decodes them: [1], or one for each row."""

    def dequantize(self) -> Tensor:
        """FP32 [..., K]."""
        return self.codes.float() * along_rows(self.scale, self.codes)


def quantize_fp8(x: Tensor, outer: Outer = "row", *, amax: Tensor | None = None) -> FP8Tensor:
    """Scale the largest magnitude, or the given `amax`, to 448 and round to E4M3."""
    check_input(x, 1, "FP8")
    x = x.detach()
    amax = outer_amax(x, outer) if amax is None else amax
    codes = to_e4m3(x.float() * along_rows(encode_scale(amax, E4M3_MAX), x))
    return FP8Tensor(codes.contiguous(), amax * (1 / E4M3_MAX))


def scaled_heads(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row [..., head_dim] divided by the power of two that brings it into E4M3's range, and that power."""
    x = x.detach().float()
    exponent = covering_exponent(outer_amax(x, "row")).clamp_(min=HEAD_EXPONENT_FLOOR)
    return x * e8m0_values((254 - exponent).to(torch.uint8)).unsqueeze(-1), e8m0_values(exponent)


def quantize_fp8_heads(x: Tensor) -> FP8Tensor:
    """The KV cache's FP8: a power-of-two scale for each row [..., head_dim].

    Decoded values are then exact in BF16, and a scale gives the same bits before or after a dot product.
    """
    scaled, scale = scaled_heads(x)
    return FP8Tensor(to_e4m3(scaled), scale)
