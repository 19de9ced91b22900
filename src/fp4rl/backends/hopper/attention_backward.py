"""Gradients of attention over packed families. No atomics, so they repeat bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.hopper.attention import Launch, key_offsets, read_tile, segment_tiles
from fp4rl.backends.hopper.primitives import LOG2_E, zeros
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import Heads

QUERY_PASS = Launch(rows=128, warps=8, stages=3)
KEY_PASS = Launch(rows=64, warps=4, stages=3)
KEYS_PER_STEP = 64
QUERIES_PER_STEP = 32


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
    for first in range(0, end, step):
        positions = first + tl.arange(0, step)
        at = keys + key_offsets(tl.minimum(positions, end - 1), prefix_length, skip, heads)
        k, v = tl.load(at), tl.load(at + heads.kv * heads.dim)
        weights = tl.exp2(tl.dot(q, k.T) * (heads.softmax_scale * LOG2_E) - log_total[:, None])
        weights = tl.where(positions[None, :] <= (prefix_length + within)[:, None], weights, 0.0)
        total = tl.dot((weights * (tl.dot(incoming, v.T) - baseline[:, None])).to(tl.bfloat16), k, total)
    tl.store(out + query_offsets, total * heads.softmax_scale, present[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _key_gradient_kernel(
    rotated: tl.tensor,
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
    """A key's readers are the rows from its own up to the segment's `readers_end`."""
    stride: tl.constexpr = (heads.query + 2 * heads.kv) * heads.dim
    group: tl.constexpr = heads.query // heads.kv
    kv_head = tl.program_id(0) % heads.kv
    start, length, _, _, readers_end, offset = read_tile(tiles, tl.program_id(0) // heads.kv)
    origin = (start + offset).to(tl.int64)
    key_rows, channels = tl.arange(0, block), tl.arange(0, heads.dim)[None, :]
    present = (offset + key_rows < length)[:, None]
    offsets = (origin + key_rows[:, None]) * stride + (heads.query + kv_head) * heads.dim + channels
    k = tl.load(rotated + offsets, present, 0.0)
    v = tl.load(rotated + offsets + heads.kv * heads.dim, present, 0.0)
    k_total, v_total = zeros(block, heads.dim), zeros(block, heads.dim)
    readers = readers_end - start - offset
    for index in range(tl.cdiv(readers, step) * group):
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
        weights = tl.where(key_rows[:, None] <= rows[None, :], weights, 0.0)
        v_total = tl.dot(weights.to(tl.bfloat16), incoming, v_total)
        k_total = tl.dot((weights * (tl.dot(v, incoming.T) - baseline[None, :])).to(tl.bfloat16), q, k_total)
    tl.store(out + offsets, k_total * heads.softmax_scale, present)
    tl.store(out + offsets + heads.kv * heads.dim, v_total, present)


def attend_backward(
    gradient: Tensor, rotated: Tensor, saved: tuple[Tensor, ...], heads: Heads, layout: PackedLayout
) -> Tensor:
    attended, log_totals = saved
    gradient, tokens = gradient.contiguous(), len(rotated)
    out, baselines = torch.empty_like(rotated), torch.empty_like(log_totals)
    rows, warps, stages = QUERY_PASS
    tiles = layout.derived(segment_tiles, rows)
    _query_gradient_kernel[(len(tiles) * heads.query,)](
        *(rotated, attended, gradient, log_totals, baselines, tiles, out, tokens, heads, rows, KEYS_PER_STEP),
        num_warps=warps,
        num_stages=stages,
    )
    rows, warps, stages = KEY_PASS
    tiles = layout.derived(segment_tiles, rows, True)
    _key_gradient_kernel[(len(tiles) * heads.kv,)](
        *(rotated, gradient, log_totals, baselines, tiles, out, tokens, heads, rows, QUERIES_PER_STEP),
        num_warps=warps,
        num_stages=stages,
    )
    return out
