"""Block scales for a weight whose inputs are known.

A weight's error costs its square times the mean square of the input channel that it multiplies. So each block
tries a few of the scales that its rule allows, and keeps the one with the least such cost. As in scale_rules,
the bytes depend on the order of every operation.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.formats.elements import E4M3
from fp4rl.formats.scale_rules import SCALE_RULES, Scales, fp8_exact_table, search_scales


class Search(NamedTuple):
    """How many allowed scales are tried on each side of the smallest that does not clip."""

    below: int
    above: int


FP8_EXACT_SEARCH = Search(1, 2)
E4M3_SEARCH = Search(2, 5)


@functools.cache
def _e4m3_table(device: torch.device) -> Tensor:
    return torch.arange(1, 127, dtype=torch.uint8).view(E4M3).float().to(device)


def choose_calibrated(
    blocks: Tensor, amax: Tensor, rule: Scales, tiled: bool, moments: Tensor
) -> tuple[Tensor, Tensor]:
    """As a scale rule's `choose`. `moments` is FP32 [blocks, 16]."""
    table, search = (fp8_exact_table, FP8_EXACT_SEARCH) if rule == "fp8_exact" else (_e4m3_table, E4M3_SEARCH)
    # A tie keeps the earlier scale, so the nearer neighbours come first.
    offsets = (*range(-1, -search.below - 1, -1), *range(1, search.above + 1))
    return search_scales(blocks, amax, SCALE_RULES[rule].peak, tiled, table(blocks.device), offsets, moments)
