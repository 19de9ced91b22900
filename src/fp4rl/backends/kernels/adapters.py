"""The two products of a dense layer's adapter.

The first has too few columns to fill a card, so K is split, at places that follow from the adapter's shape alone.
Learner and sampler add the parts in the same order, and so get the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import (
    STABLE,
    await_inputs,
    cdiv,
    pair_sum,
    power_of_two,
    release_next,
    zeros,
)
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.tiling import DECODING_ROWS, multiprocessors

_LEAST_PART, _MOST_PARTS = 512, 16
_MOST_RANK_BLOCK = 64
_UNCROWDED_ROWS = 32


def _part_depth(rank: int, depth: int) -> int:
    """With a high rank, the parts' FP32 sums would take more memory traffic than the input."""
    wanted = max(_LEAST_PART, 8 * rank, cdiv(depth, _MOST_PARTS))
    return cdiv(wanted, 256) * 256


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _shrink_gemm_kernel(
    x: tl.tensor,
    lora_a: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    rank: tl.constexpr,
    depth: tl.constexpr,
    part_depth: tl.constexpr,
    tile: tl.constexpr,
    waits_late: tl.constexpr,
    releases_early: tl.constexpr,
    target: tl.constexpr,
) -> None:
    if not waits_late:
        await_inputs(target)
    elif releases_early:
        release_next(target)
    tokens = tl.program_id(0).to(tl.int64) * tile[0] + tl.arange(0, tile[0])[:, None]
    ranks = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])[None, :]
    sums = zeros(tile[0], tile[1])
    for step in range(part_depth // tile[2]):
        ks = tl.program_id(2) * part_depth + step * tile[2] + tl.arange(0, tile[2])
        left = tl.load(x + tl.minimum(tokens, rows - 1) * depth + ks[None, :], ks[None, :] < depth, 0.0)
        right = tl.load(lora_a + tl.minimum(ranks, rank - 1) * depth + ks[:, None], ks[:, None] < depth, 0.0)
        sums = tl.dot(left, right, sums)
    if waits_late:
        await_inputs(target)
    at = parts + (tokens * tl.num_programs(2) + tl.program_id(2)) * rank + ranks
    tl.store(at, sums, (tokens < rows) & (ranks < rank))


@triton.jit
def _narrow(
    parts: tl.tensor, tokens: tl.tensor, ranks: tl.tensor, rank: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """BF16 [tokens, ranks]. One load for all parts, or Triton would send each through shared memory."""
    numbers = tl.arange(0, triton.next_power_of_2(count))[None, None, :]
    at = parts + (tokens * (count * rank) + ranks)[:, :, None] + numbers * rank
    each = tl.load(at, (ranks < rank)[:, :, None] & (numbers < count), 0.0)
    total = pair_sum(tl.reshape(each, [tokens.numel * ranks.numel, numbers.numel]))
    return tl.reshape(total, [tokens.numel, ranks.numel]).to(tl.bfloat16)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor, rank: tl.constexpr, count: tl.constexpr
) -> None:
    tokens = tl.minimum(tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32), rows - 1)[:, None]
    ranks = tl.program_id(1) * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + tokens * rank + ranks, _narrow(parts, tokens, ranks, rank, count), ranks < rank)


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _widen_gemm_kernel(
    parts: tl.tensor,
    lora_b: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    rank: tl.constexpr,
    count: tl.constexpr,
    tile: tl.constexpr,
    target: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * tile[0] + tl.arange(0, tile[0])[:, None]
    outputs = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])[None, :]
    ranks = tl.arange(0, tile[2])
    factors = lora_b + tl.minimum(outputs, columns - 1) * rank + ranks[:, None]
    # The kernel before only reads an adapter's weights.
    right = tl.load(factors, ranks[:, None] < rank, 0.0)
    await_inputs(target)
    at, present = out + tokens * columns + outputs, (tokens < rows) & (outputs < columns)
    base = tl.load(at, present)
    sums = zeros(tile[0], tile[1])
    for first in tl.static_range(0, rank, tl.constexpr(tile[2])):
        if first > 0:
            right = tl.load(factors + first, first + ranks[:, None] < rank, 0.0)
        sums = tl.dot(
            _narrow(parts, tl.minimum(tokens, rows - 1), first + ranks[None, :], rank, count), right, sums
        )
    tl.store(at, sums.to(base.dtype).to(tl.float32) + base.to(tl.float32), present)


def _parts(x: Tensor, lora_a: Tensor, waits_late: bool, target: Target) -> Tensor:
    """FP32 [rows, parts, rank]."""
    rows, (rank, depth) = len(x), lora_a.shape
    part_depth = _part_depth(rank, depth)
    parts = x.new_empty(rows, cdiv(depth, part_depth), rank, dtype=torch.float32)
    # A few rows' tiles are small, to fit on a multiprocessor beside the layer's own product.
    tile = (16, 16, 256) if rows <= DECODING_ROWS else (64, min(power_of_two(rank), _MOST_RANK_BLOCK), 64)
    grid = (cdiv(rows, tile[0]), cdiv(rank, tile[1]), parts.shape[1])
    # Many programs that start early crowd onto the multiprocessors that the layer's product leaves free.
    waiting = (waits_late, rows <= _UNCROWDED_ROWS)
    # With two warps every tile is a chain of mma.sync steps.
    launch = STABLE | target.options(overlapped=True) | {"num_warps": 2, "num_stages": 3}
    _shrink_gemm_kernel[grid](
        x, lora_a, parts, rows, rank, depth, part_depth, tile, *waiting, target, **launch
    )
    return parts


def shrink(x: Tensor, lora_a: Tensor, target: Target = HOPPER) -> Tensor:
    out = x.new_empty(len(x), len(lora_a), dtype=torch.bfloat16)
    if len(x):
        parts = _parts(x.bfloat16().contiguous(), lora_a, False, target)
        rows, count, rank = parts.shape
        launch = STABLE | target.options()
        _sum_parts_kernel[(cdiv(rows, 32), cdiv(rank, 16))](parts, out, rows, rank, count, **launch)
    return out


def add_adapter(
    out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, follows_ours: bool, target: Target = HOPPER
) -> None:
    """If the last kernel was ours, x was complete before it let this one start, and the two run side by side."""
    if not len(x):
        return
    ready = x.bfloat16().contiguous()
    parts = _parts(ready, lora_a, follows_ours and ready is x and target.is_hopper, target)
    (rows, count, rank), columns = parts.shape, len(lora_b)
    is_large = rows * columns >= 32 * 256 * multiprocessors(x.device)
    tile = (*((32, 256) if is_large else (16, 64)), min(power_of_two(rank), _MOST_RANK_BLOCK))
    grid = (cdiv(rows, tile[0]), cdiv(columns, tile[1]))
    # More warps than a part of the narrow tile can occupy would share its sum, through shared memory.
    launch = STABLE | target.options(overlapped=True) | {"num_warps": min(tile[0] * tile[2] // 128, 4)}
    _widen_gemm_kernel[grid](parts, lora_b, out, rows, columns, rank, count, tile, target, **launch)
