"""Gradients of attention over packed families. Sums have a fixed order, so they repeat bit for bit."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.attention import (
    WIDE_HEAD,
    Launch,
    first_key,
    fitted,
    host_tiles,
    key_offsets,
    read_tile,
    sees,
    segment_tiles,
)
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import LOG2_E, zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.layout import PackedLayout, repeated, runs, to_device
from fp4rl.backends.records import Heads

QUERY_PASS = Launch(rows=128, warps=8, stages=3)
KEY_PASS = Launch(rows=64, warps=4, stages=3)
_PORTABLE_QUERY_PASS = Launch(rows=128, warps=8, stages=2)
_PORTABLE_KEY_PASS = Launch(rows=128, warps=8, stages=2)
KEYS_PER_STEP = 64
QUERIES_PER_STEP = 32
_READERS_PER_PART = 640


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _query_gradient_kernel(
    rotated: tl.tensor,
    attended: tl.tensor,
    gradient: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Also writes `baselines`: each output's dot with its gradient, which softmax's derivative subtracts."""
    stride: tl.constexpr = (heads.query + 2 * heads.kv) * heads.dim
    head = tl.program_id(0) % heads.query
    start, length, prefix_start, prefix_length, _, offset = read_tile(tiles, tl.program_id(0) // heads.query)
    within = offset + tl.arange(0, block)
    present = within < length
    rows, channels = (start + within).to(tl.int64), tl.arange(0, heads.dim)[None, :]
    query_offsets = rows[:, None] * stride + head * heads.dim + channels
    output_offsets = (rows[:, None] * heads.query + head) * heads.dim + channels
    q = tl.load(rotated + query_offsets, present[:, None], 0.0)
    incoming = tl.load(gradient + output_offsets, present[:, None], 0.0)
    output = tl.load(attended + output_offsets, present[:, None], 0.0)
    baseline = tl.sum(incoming.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(baselines + head.to(tl.int64) * tokens + rows, baseline, present)
    log_total = tl.load(log_totals + head.to(tl.int64) * tokens + rows, present, 0.0)
    keys = (
        rotated
        + prefix_start.to(tl.int64) * stride
        + (heads.query + head // (heads.query // heads.kv)) * heads.dim
    )
    skip = start - prefix_start - prefix_length
    end = prefix_length + tl.minimum(offset + block, length)
    total = zeros(block, heads.dim)
    for first in range(first_key(prefix_length + offset, heads), end, step):
        positions = first + tl.arange(0, step)
        at = keys + key_offsets(tl.minimum(positions, end - 1), prefix_length, skip, heads)
        k, v = tl.load(at), tl.load(at + heads.kv * heads.dim)
        weights = tl.exp2(tl.dot(q, k.T) * (heads.softmax_scale * LOG2_E) - log_total[:, None])
        weights = tl.where(sees((prefix_length + within)[:, None], positions[None, :], heads), weights, 0.0)
        total = tl.dot((weights * (tl.dot(incoming, v.T) - baseline[:, None])).to(tl.bfloat16), k, total)
    tl.store(out + query_offsets, total * heads.softmax_scale, present[:, None])


class _KeyTiles(NamedTuple):
    tiles: Tensor
    """int32 [tiles, 7]: first row, rows, readers in a part, all readers, first partial sum, parts, this part."""
    arrivals: Tensor
    """Zeros, one for each partial sum and KV head."""


def _key_tiles(layout: PackedLayout, rows: int, kv_heads: int, window: int) -> _KeyTiles:
    """A short prefix has few tiles and very many readers, so its readers are split among programs."""
    start, length, _, _, readers_end, offset = host_tiles(layout, rows).unbind(1)
    readers = readers_end - start - offset
    if window:
        # Only where no other segment reads the keys do the readers' positions rise with their rows.
        readers = torch.where(readers_end == start + length, readers.clamp(max=rows + window), readers)
    parts = ((readers_end - start) // (4 * length).clamp(min=_READERS_PER_PART)).clamp(1, 16)
    share = -(-readers // (parts * rows)) * rows
    partials = parts.masked_fill(parts == 1, 0)
    columns = [start + offset, length - offset, share, readers, partials.cumsum(0) - partials, parts]
    tiles = repeated(torch.stack(columns, dim=1), parts)
    part = runs([(0, count) for count in parts.tolist()])
    work = torch.minimum(tiles[:, 2], tiles[:, 3] - part * tiles[:, 2])
    tiles = torch.cat([tiles, part[:, None]], dim=1)[work.argsort(descending=True, stable=True)].int()
    arrivals = torch.zeros(max(int(partials.sum()), 1) * kv_heads, dtype=torch.int32, device=layout.device)
    return _KeyTiles(to_device(tiles, layout.device), arrivals)


@triton.jit
def _add_parts(partials: tl.tensor, parts: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    total = tl.load(partials, cache_modifier=".cg")
    for part in range(1, parts):
        total += tl.load(partials + part * stride, cache_modifier=".cg")
    return total


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _key_gradient_kernel(
    rotated: tl.tensor,
    gradient: tl.tensor,
    log_totals: tl.tensor,
    baselines: tl.tensor,
    tiles: tl.tensor,
    arrivals: tl.tensor,
    partials: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """A key's readers are the rows from its own up to its segment's `readers_end`."""
    stride: tl.constexpr = (heads.query + 2 * heads.kv) * heads.dim
    group: tl.constexpr = heads.query // heads.kv
    kv_head, tile = tl.program_id(0) % heads.kv, tiles + tl.program_id(0) // heads.kv * 7
    first_row, length, share, all_readers, first_partial, parts = read_tile(tile, 0)
    origin, part = first_row.to(tl.int64), tl.load(tile + 6)
    key_rows, channels = tl.arange(0, block), tl.arange(0, heads.dim)[None, :]
    present = (key_rows < length)[:, None]
    offsets = (origin + key_rows[:, None]) * stride + (heads.query + kv_head) * heads.dim + channels
    k = tl.load(rotated + offsets, present, 0.0)
    v = tl.load(rotated + offsets + heads.kv * heads.dim, present, 0.0)
    k_total, v_total = zeros(block, heads.dim), zeros(block, heads.dim)
    readers = tl.minimum(all_readers, (part + 1) * share)
    for index in range(part * share // step * group, tl.cdiv(readers, step) * group):
        head, rows = kv_head * group + index % group, index // group * step + tl.arange(0, step)
        reads = rows < readers
        q = tl.load(
            rotated + origin * stride + (rows[:, None] * stride + head * heads.dim + channels),
            reads[:, None],
            0.0,
        )
        at = (
            gradient
            + origin * (heads.query * heads.dim)
            + ((rows[:, None] * heads.query + head) * heads.dim + channels)
        )
        incoming = tl.load(at, reads[:, None], 0.0)
        per_head = head.to(tl.int64) * tokens + origin
        log_total = tl.load(log_totals + per_head + rows, reads, 0.0)
        baseline = tl.load(baselines + per_head + rows, reads, 0.0)
        weights = tl.exp2(tl.dot(k, q.T) * (heads.softmax_scale * LOG2_E) - log_total[None, :])
        visible = key_rows[:, None] <= rows[None, :]
        if heads.window > 0:
            key_positions = tl.load(positions + origin) + key_rows
            visible &= (
                tl.load(positions + origin + rows, reads, 0)[None, :] - key_positions[:, None] < heads.window
            )
        weights = tl.where(visible, weights, 0.0)
        v_total = tl.dot(weights.to(tl.bfloat16), incoming, v_total)
        k_total = tl.dot((weights * (tl.dot(v, incoming.T) - baseline[None, :])).to(tl.bfloat16), q, k_total)
    if parts == 1:
        tl.store(out + offsets, k_total * heads.softmax_scale, present)
        tl.store(out + offsets + heads.kv * heads.dim, v_total, present)
    else:
        size: tl.constexpr = block * heads.dim
        slot = first_partial * heads.kv + kv_head
        sums = partials + slot.to(tl.int64) * (2 * size) + key_rows[:, None] * heads.dim + channels
        tl.store(sums + part * (heads.kv * 2 * size), k_total * heads.softmax_scale)
        tl.store(sums + part * (heads.kv * 2 * size) + size, v_total)
        tl.debug_barrier()
        # The last program to arrive adds the parts, in a fixed order.
        if tl.atomic_add(arrivals + slot, 1) == parts - 1:
            tl.store(arrivals + slot, 0)
            tl.store(out + offsets, _add_parts(sums, parts, heads.kv * 2 * size), present)
            tl.store(
                out + offsets + heads.kv * heads.dim,
                _add_parts(sums + size, parts, heads.kv * 2 * size),
                present,
            )


def attend_backward(
    gradient: Tensor,
    rotated: Tensor,
    saved: tuple[Tensor, ...],
    heads: Heads,
    layout: PackedLayout,
    target: Target = HOPPER,
) -> Tensor:
    attended, log_totals = saved
    gradient, tokens = gradient.contiguous(), len(rotated)
    out, baselines = torch.empty_like(rotated), torch.empty_like(log_totals)
    rows, warps, stages = fitted(QUERY_PASS if target.is_hopper else _PORTABLE_QUERY_PASS, heads, target)
    keys_per_step = KEYS_PER_STEP if heads.dim < WIDE_HEAD else KEYS_PER_STEP // 2
    tiles = layout.derived(segment_tiles, rows)
    tensors = (rotated, attended, gradient, log_totals, baselines, tiles, out)
    _query_gradient_kernel[(len(tiles) * heads.query,)](
        *tensors, tokens, heads, rows, keys_per_step, num_warps=warps, num_stages=stages, **target.options()
    )
    rows, warps, stages = fitted(KEY_PASS if target.is_hopper else _PORTABLE_KEY_PASS, heads, target)
    tiles, arrivals = layout.derived(_key_tiles, rows, heads.kv, heads.window)
    partials = log_totals.new_empty(len(arrivals), 2, rows, heads.dim)
    buffers = (rotated, gradient, log_totals, baselines, tiles, arrivals, partials, layout.positions, out)
    _key_gradient_kernel[(len(tiles) * heads.kv,)](
        *buffers,
        tokens,
        heads,
        rows,
        QUERIES_PER_STEP,
        num_warps=warps,
        num_stages=stages,
        **target.options(),
    )
    return out
