"""The KV cache's NVFP4: FP8-exact block scales, under a power of two for each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.formats.elements import round_e2m1, to_e4m3
from fp4rl.formats.fp8 import scaled_heads
from fp4rl.formats.scale_rules import BLOCK, SCALE_RULES

WIDE_POSITIONS = 4
"""So many first positions keep eight bits, since attention piles up on them. A sliding window of wide ones would
make a key's value depend on who reads it, and the learner has each key once."""


@dataclass(frozen=True)
class NVFP4Heads:
    elements: Tensor
    """FP32 [..., dim]: E2M1 values, or E4M3 ones in a wide head."""
    block_scales: Tensor
    """FP32 [..., dim/16], which are 1 in a wide head."""
    scale: Tensor
    """FP32 [...]."""

    def dequantize(self) -> Tensor:
        """FP32 [..., dim], and exact in BF16."""
        return self.elements * self.block_scales.repeat_interleave(BLOCK, -1) * self.scale.unsqueeze(-1)


def quantize_nvfp4_heads(x: Tensor, positions: Tensor) -> NVFP4Heads:
    """`x` is [tokens, heads, dim], and `positions` [tokens]."""
    scaled, scale = scaled_heads(x)
    # At most 224, so that a block with the head's largest number has scales to choose from.
    scaled, rule = scaled * 0.5, SCALE_RULES["fp8_exact"]
    blocks = scaled.reshape(-1, x.shape[-1] // BLOCK, BLOCK)
    block_scales, divided = rule.choose(blocks, blocks.new_full((1, 1, 1), rule.peak), rule.peak, False)
    is_wide = (positions < WIDE_POSITIONS)[:, None, None]
    elements = torch.where(is_wide, to_e4m3(scaled).float(), round_e2m1(divided).view_as(x))
    return NVFP4Heads(elements, torch.where(is_wide, 1.0, block_scales.view(*x.shape[:2], -1)), scale * 2)
