"""MXFP8: E4M3 elements with a power-of-two scale for each 32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.formats.elements import E4M3_MAX, to_e4m3
from fp4rl.formats.nvfp4 import times_block_scales
from fp4rl.formats.outer_scale import check_input

MX_BLOCK = 32
_NAN_BYTE = 255


@dataclass(frozen=True)
class MXFP8Tensor:
    codes: Tensor
    """E4M3 [..., K]."""
    scales: Tensor
    """E8M0 as uint8 [..., K/32]: byte b stands for 2^(b-127), and 255 for NaN."""

    def dequantize(self) -> Tensor:
        """FP32 [..., K]."""
        return times_block_scales(self.codes.float(), e8m0_values(self.scales))


def e8m0_values(scale_bytes: Tensor) -> Tensor:
    bits = scale_bytes.int() << 23
    # 2^-127 is subnormal in FP32, and NaN needs a mantissa: both set the top mantissa bit.
    special = (scale_bytes == 0) | (scale_bytes == _NAN_BYTE)
    return torch.where(special, bits | (1 << 22), bits).view(torch.float32)


def covering_exponent(amax: Tensor) -> Tensor:
    """The biased exponent (int32) of the smallest power of two by which `amax` fits in E4M3."""
    bits = (amax * (1 / E4M3_MAX)).view(torch.int32)
    exponent = torch.where(bits <= 1 << 22, 0, (bits + 0x7FFFFF) >> 23)
    return torch.where(amax.isfinite(), exponent, _NAN_BYTE)


def quantize_mxfp8(x: Tensor) -> MXFP8Tensor:
    """Quantize along the last dimension. Scales are rounded up, so nothing clips."""
    check_input(x, MX_BLOCK, "MXFP8")
    blocks = x.detach().float().unflatten(-1, (x.shape[-1] // MX_BLOCK, MX_BLOCK))
    exponent = covering_exponent(blocks.abs().amax(-1))
    inverse = e8m0_values((254 - exponent).to(torch.uint8))
    codes = to_e4m3(blocks * inverse.unsqueeze(-1)).flatten(-2).contiguous()
    return MXFP8Tensor(codes, exponent.to(torch.uint8).contiguous())
