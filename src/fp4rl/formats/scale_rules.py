"""The rules that choose an NVFP4 block's E4M3 scale.

Each takes FP32 blocks [rows, blocks, 16] and the outer maximum [rows or 1, 1, 1]. It returns the scales
[rows, blocks, 1] and the blocks divided by them, ready to be rounded to E2M1. Every operation rounds once to
FP32 and sums have a fixed order, because the bytes depend on both.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fp4rl.formats.elements import E2M1_MAX, FP32_MAX, divide, round_e2m1, to_e4m3
from fp4rl.formats.outer_scale import encode_scale

Scales = Literal["nearest", "four_over_six", "four_over_six_mse", "four_over_six_448", "fp8_exact"]
BLOCK = 16

FP8_EXACT_SCALES = (
    2.0**-8,
    2.0**-7,
    1.5 * 2.0**-7,
    *(significand * 2.0**exponent for exponent in range(-6, 6) for significand in (1.0, 1.25, 1.5)),
    64.0,
)
"""The forty E4M3 scales whose product with every E2M1 value is again an E4M3 number."""

ALMOST_ONE_SIXTH = (1 - 2.0**-20) / 6
"""Just under 1/6, so that a rounding error in the outer scale does not count as clipping."""


@dataclass(frozen=True)
class ScaleRule:
    peak: float
    """What the outer maximum is scaled to."""
    choose: Callable[[Tensor, Tensor, float, bool], tuple[Tensor, Tensor]]


def _block_amax(blocks: Tensor, tiled: bool) -> Tensor:
    amax = blocks.abs().amax(-1, keepdim=True)
    return amax.unflatten(0, (-1, BLOCK)).amax(1).repeat_interleave(BLOCK, 0) if tiled else amax


def _tile_total(row_errors: Tensor, tiled: bool) -> Tensor:
    if not tiled:
        return row_errors
    errors = row_errors.unflatten(0, (-1, BLOCK))
    while errors.shape[1] > 1:
        first, second = errors.chunk(2, dim=1)
        errors = first + second
    return errors[:, 0].repeat_interleave(BLOCK, 0)


def _divided(blocks: Tensor, scales: Tensor, encode: Tensor) -> Tensor:
    return blocks * divide(1.0, scales * divide(1.0, encode)).clamp_(max=FP32_MAX)


def _nearest(blocks: Tensor, amax: Tensor, peak: float, tiled: bool) -> tuple[Tensor, Tensor]:
    encode = encode_scale(amax, peak)
    scales = to_e4m3(_block_amax(blocks, tiled) * (encode * (1 / E2M1_MAX))).float()
    return scales, _divided(blocks, scales, encode)


def _four_over_six(
    blocks: Tensor, amax: Tensor, peak: float, tiled: bool, squared: bool = False
) -> tuple[Tensor, Tensor]:
    encode = encode_scale(amax, peak)

    def error(scales: Tensor) -> Tensor:
        decoded = divide(round_e2m1(_divided(blocks, scales, encode)) * scales * amax, peak)
        misses = decoded - blocks
        columns = (misses * misses if squared else misses.abs()).split(1, dim=-1)
        return _tile_total(functools.reduce(torch.add, columns), tiled)

    ideal = divide(_block_amax(blocks, tiled), E2M1_MAX) * encode
    to_six, to_four = to_e4m3(ideal).float(), to_e4m3(ideal * 1.5).float()
    scales = torch.where(error(to_four) < error(to_six), to_four, to_six)
    return scales, _divided(blocks, scales, encode)


@functools.cache
def fp8_exact_table(device: torch.device) -> Tensor:
    return torch.tensor(FP8_EXACT_SCALES, dtype=torch.float32, device=device)


def search_scales(
    blocks: Tensor,
    amax: Tensor,
    peak: float,
    tiled: bool,
    table: Tensor,
    offsets: Sequence[int],
    moments: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The least squared error, weighted by any `moments`, among the smallest scale in `table` that does not clip
    and those at `offsets` from it. A tie keeps the earlier one.
    """
    blocks = blocks * encode_scale(amax, peak)

    def squared_error(scales: Tensor) -> Tensor:
        divided = blocks * divide(1.0, scales)
        errors = round_e2m1(divided).sub_(divided).square_()
        errors = errors if moments is None else errors.mul_(moments)
        while errors.shape[-1] > 1:
            errors = errors[..., 0::2] + errors[..., 1::2]
        return _tile_total(errors * (scales * scales), tiled)

    last = len(table) - 1
    unclipped = torch.searchsorted(table, _block_amax(blocks, tiled) * ALMOST_ONE_SIXTH).clamp_(max=last)
    scales = table[unclipped]
    least = squared_error(scales)
    for offset in offsets:
        neighbour = table[(unclipped + offset).clamp_(0, last)]
        error = squared_error(neighbour)
        is_better = error < least
        scales, least = torch.where(is_better, neighbour, scales), torch.where(is_better, error, least)
    return torch.where(amax.isnan(), amax, scales), blocks * divide(1.0, scales)


def _fp8_exact(blocks: Tensor, amax: Tensor, peak: float, tiled: bool) -> tuple[Tensor, Tensor]:
    return search_scales(blocks, amax, peak, tiled, fp8_exact_table(blocks.device), (-1, 1))


SCALE_RULES: dict[Scales, ScaleRule] = {
    "nearest": ScaleRule(peak=6.0 * 448, choose=_nearest),
    "four_over_six": ScaleRule(peak=6.0 * 256, choose=_four_over_six),
    "four_over_six_mse": ScaleRule(peak=6.0 * 256, choose=functools.partial(_four_over_six, squared=True)),
    "four_over_six_448": ScaleRule(peak=6.0 * 448, choose=_four_over_six),
    "fp8_exact": ScaleRule(peak=6.0 * 48, choose=_fp8_exact),
}
