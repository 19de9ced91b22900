"""Exact attention: a full pass and a decoding step that give the same bits.

Both walk keys in tiles of KEY_TILE counted from position 0, through the one function `absorb`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.cache import DecodeBatch, PagedCache
from fp4rl.backends.hopper.primitives import LOG2_E, STABLE, zeros
from fp4rl.backends.hopper.rotary import PAGE_TOKENS, cache_pointer, regrouped
from fp4rl.backends.layout import PackedLayout, to_device
from fp4rl.backends.records import Heads
from fp4rl.formats.elements import E4M3

KEY_TILE = tl.constexpr(64)


class Launch(NamedTuple):
    rows: int
    warps: int
    stages: int


FULL_PASS = Launch(rows=128, warps=8, stages=3)
DECODING = Launch(rows=16, warps=2, stages=5)


def segment_tiles(layout: PackedLayout, rows: int, by_readers: bool = False) -> Tensor:
    """int32 [tiles, 6]: a segment's five fields and a tile's offset in it, the most work first."""
    segments = torch.tensor(layout.segments, dtype=torch.int32).view(-1, 5)
    counts = (segments[:, 1] + rows - 1) // rows
    firsts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    offsets = ((torch.arange(len(firsts)) - firsts) * rows).int()
    tiles = torch.cat([segments.repeat_interleave(counts, 0), offsets[:, None]], dim=1)
    work = tiles[:, 4] - tiles[:, 0] - offsets if by_readers else tiles[:, 3] + offsets
    return to_device(tiles[work.argsort(descending=True, stable=True)], layout.device)


@triton.jit
def read_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    at = tiles + index * 6
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def key_offsets(
    positions: tl.tensor, prefix_length: tl.tensor, skip: tl.tensor, heads: tl.constexpr
) -> tl.tensor:
    """Offsets from the family's first row. `skip` counts the rows between the prefix and the segment."""
    rows = tl.where(positions < prefix_length, positions, positions + skip)
    return rows[:, None] * ((heads.query + 2 * heads.kv) * heads.dim) + tl.arange(0, heads.dim)[None, :]


@triton.jit
def _start(rows: tl.constexpr, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full([rows], float("-inf"), tl.float32), zeros(rows, 16), zeros(rows, dim)


@triton.jit
def absorb(
    state: tl.tuple, scores: tl.tensor, v: tl.tensor, v_scales: tl.tensor, ones: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One online-softmax step. The denominator is a dot with ones, because tl.sum's order follows the layout."""
    top, total, weighted = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    decay = tl.exp2(top - new_top)[:, None]
    weights = tl.exp2(scores - new_top[:, None])
    total = tl.dot(weights.to(tl.bfloat16), ones, total * decay)
    if v_scales is not None:
        weights *= v_scales[None, :]
    return new_top, total, tl.dot(weights.to(tl.bfloat16), v, weighted * decay)


@triton.jit(do_not_specialize=["tokens"])
def _full_pass_kernel(
    rotated: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    stride: tl.constexpr = (heads.query + 2 * heads.kv) * heads.dim
    head = tl.program_id(0) % heads.query
    start, length, prefix_start, prefix_length, _, offset = read_tile(tiles, tl.program_id(0) // heads.query)
    within = offset + tl.arange(0, block)
    rows, channels = (start + within).to(tl.int64), tl.arange(0, heads.dim)[None, :]
    q = tl.load(
        rotated + rows[:, None] * stride + head * heads.dim + channels, (within < length)[:, None], 0.0
    )
    keys = (
        rotated
        + prefix_start.to(tl.int64) * stride
        + (heads.query + head // (heads.query // heads.kv)) * heads.dim
    )
    values = keys + heads.kv * heads.dim
    skip = start - prefix_start - prefix_length
    ones = tl.full([KEY_TILE, 16], 1.0, tl.bfloat16)
    state = _start(block, heads.dim)
    visible_to_all = (prefix_length + offset + 1) // KEY_TILE * KEY_TILE
    end = prefix_length + tl.minimum(offset + block, length)
    for first in range(0, visible_to_all, KEY_TILE):
        at = key_offsets(first + tl.arange(0, KEY_TILE), prefix_length, skip, heads)
        scores = tl.dot(q, tl.load(keys + at).T) * (heads.softmax_scale * LOG2_E)
        state = absorb(state, scores, tl.load(values + at), None, ones)
    for first in range(visible_to_all, end, KEY_TILE):
        positions = first + tl.arange(0, KEY_TILE)
        at = key_offsets(tl.minimum(positions, end - 1), prefix_length, skip, heads)
        scores = tl.dot(q, tl.load(keys + at).T) * (heads.softmax_scale * LOG2_E)
        scores = tl.where(positions[None, :] <= (prefix_length + within)[:, None], scores, float("-inf"))
        state = absorb(state, scores, tl.load(values + at), None, ones)
    top, totals, weighted = state
    total = tl.max(totals, 1)
    at = out + (rows[:, None] * heads.query + head) * heads.dim + channels
    tl.store(at, weighted * (1.0 / total)[:, None], (within < length)[:, None])
    tl.store(log_totals + head.to(tl.int64) * tokens + rows, top + tl.log2(total), within < length)


def attend(rotated: Tensor, heads: Heads, layout: PackedLayout) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each softmax's denominator [heads, tokens]."""
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    log_totals = rotated.new_empty(heads.query, len(rotated), dtype=torch.float32)
    rows, warps, stages = FULL_PASS
    tiles = layout.derived(segment_tiles, rows)
    _full_pass_kernel[(len(tiles) * heads.query,)](
        rotated,
        tiles,
        out,
        log_totals,
        len(rotated),
        heads,
        rows,
        num_warps=warps,
        num_stages=stages,
        **STABLE,
    )
    return out, log_totals


@triton.jit(
    do_not_specialize=["layer", "table_stride"],
    do_not_specialize_on_alignment=["prefix_lengths", "positions"],
)
def _decoding_kernel(
    rotated: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    prefix_lengths: tl.tensor,
    positions: tl.tensor,
    fp8_ones: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """One program for each sequence and KV head; the query heads that share it are the tile's rows."""
    group: tl.constexpr = heads.query // heads.kv
    sequence, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    member = tl.program_id(1) * block + tl.arange(0, block)[:, None]
    head, channels = kv_head * group + member, tl.arange(0, heads.dim)[None, :]
    tile, q_channels = tl.arange(0, KEY_TILE), channels
    if fp8_ones is None:
        entries = cache_pointer(addresses + 2 * layer, tl.bfloat16)
        ones = tl.full([KEY_TILE, 16], 1.0, tl.bfloat16)
    else:
        entries = cache_pointer(addresses + 2 * layer, tl.float8e4nv)
        scales = cache_pointer(addresses + 2 * layer + 1, tl.float32)
        # Loaded as 8 bits, so that the denominator's terms are regrouped like the values'.
        ones = tl.load(fp8_ones + tile[:, None] * 16 + tl.arange(0, 16)[None, :]).to(tl.bfloat16)
        tile, q_channels = regrouped(tile), regrouped(channels)
    q = tl.load(
        rotated + (sequence * (heads.query + 2 * heads.kv) + head) * heads.dim + q_channels,
        member < group,
        0.0,
    )
    last, prefix_length = (
        tl.load(positions + sequence).to(tl.int32),
        tl.load(prefix_lengths + sequence).to(tl.int32),
    )
    padding = -prefix_length & (PAGE_TOKENS - 1)
    pages = page_table + sequence * table_stride
    to_values: tl.constexpr = heads.kv * PAGE_TOKENS
    state = _start(block, heads.dim)
    for first in range(0, last + 1, KEY_TILE):
        # Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
        place = tl.minimum(first + tile, last)
        place = tl.where(place < prefix_length, place, place + padding)
        page = tl.load(pages + place // PAGE_TOKENS).to(tl.int64)
        entry = (page * (2 * heads.kv) + kv_head) * PAGE_TOKENS + place % PAGE_TOKENS
        at = entries + entry[:, None] * heads.dim + channels
        scores = tl.dot(q, tl.load(at).to(tl.bfloat16).T)
        v_scales = None
        if fp8_ones is not None:
            scores *= tl.load(scales + entry)[None, :]
            v_scales = tl.load(scales + entry + to_values)
        scores = tl.where(
            (first + tile <= last)[None, :], scores * (heads.softmax_scale * LOG2_E), float("-inf")
        )
        state = absorb(state, scores, tl.load(at + to_values * heads.dim).to(tl.bfloat16), v_scales, ones)
    _, totals, weighted = state
    result = weighted * (1.0 / tl.max(totals, 1))[:, None]
    tl.store(out + (sequence * heads.query + head) * heads.dim + channels, result, member < group)


_FP8_ONES: dict[torch.device, Tensor] = {}


def attend_cached(rotated: Tensor, cache: PagedCache, layer: int, batch: DecodeBatch) -> Tensor:
    heads, device = cache.heads, rotated.device
    if cache.is_fp8 and device not in _FP8_ONES:
        _FP8_ONES[device] = torch.ones(KEY_TILE.value, 16, device=device).to(E4M3)
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    rows, warps, stages = DECODING
    _decoding_kernel[(len(rotated) * heads.kv, triton.cdiv(heads.query // heads.kv, rows))](
        rotated,
        cache.addresses,
        layer,
        batch.page_table,
        batch.page_table.stride(0),
        batch.prefix_lengths,
        batch.positions,
        _FP8_ONES[device] if cache.is_fp8 else None,
        out,
        heads,
        rows,
        num_warps=warps,
        num_stages=stages,
        **STABLE,
    )
    return out
