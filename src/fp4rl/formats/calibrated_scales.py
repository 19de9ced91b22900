"""Block scales for a weight whose inputs are known.

A weight's error costs its square times the mean square of the input channel that it multiplies. So each block
tries a few of the scales that its rule allows, and keeps the one with the least such cost. As in scale_rules,
the bytes depend on the order of every operation.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.formats.elements import E4M3, divide, round_e2m1
from fp4rl.formats.outer_scale import encode_scale
from fp4rl.formats.scale_rules import (
    ALMOST_ONE_SIXTH,
    FP8_EXACT_SCALES,
    SCALE_RULES,
    Scales,
    block_amax,
    pairwise_sum,
    tile_total,
)


class Search(NamedTuple):
    """How many allowed scales are tried on each side of the smallest that does not clip."""

    below: int
    above: int


FP8_EXACT_SEARCH = Search(1, 2)
E4M3_SEARCH = Search(2, 5)


@functools.cache
def _allowed_scales(is_fp8_exact: bool, device: torch.device) -> Tensor:
    positive = torch.arange(1, 127, dtype=torch.uint8).view(E4M3).float()
    return (torch.tensor(FP8_EXACT_SCALES) if is_fp8_exact else positive).to(device)


def choose_calibrated(
    blocks: Tensor, amax: Tensor, rule: Scales, tiled: bool, moments: Tensor
) -> tuple[Tensor, Tensor]:
    """As a scale rule's `choose`. `moments` is FP32 [blocks, 16]."""
    table = _allowed_scales(rule == "fp8_exact", blocks.device)
    search = FP8_EXACT_SEARCH if rule == "fp8_exact" else E4M3_SEARCH
    blocks = blocks * encode_scale(amax, SCALE_RULES[rule].peak)

    def cost(scales: Tensor) -> Tensor:
        divided = blocks * divide(1.0, scales)
        errors = round_e2m1(divided).sub_(divided).square_().mul_(moments)
        return tile_total(pairwise_sum(errors) * (scales * scales), tiled)

    last = len(table) - 1
    unclipped = torch.searchsorted(table, block_amax(blocks, tiled) * ALMOST_ONE_SIXTH).clamp_(max=last)
    scales = table[unclipped]
    least = cost(scales)
    # A tie keeps the earlier scale, so the nearer neighbours come first.
    for offset in (*range(-1, -search.below - 1, -1), *range(1, search.above + 1)):
        neighbour = table[(unclipped + offset).clamp_(0, last)]
        own = cost(neighbour)
        scales, least = torch.where(own < least, neighbour, scales), torch.where(own < least, own, least)
    return torch.where(amax.isnan(), amax, scales), blocks * divide(1.0, scales)
