"""Exact attention over packed sequences.

Keys are walked in tiles of KEY_TILE counted from position 0. Each span of KEY_SPAN keys starts afresh, and is then
merged with those before it, so that decoding can take spans side by side. decoding.py repeats all of that operation
for operation, which is what makes the two give the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import LOG2_E, STABLE, cdiv, zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.layout import PackedLayout, repeated, runs, to_device
from fp4rl.backends.records import Heads

KEY_TILE = tl.constexpr(64)
KEY_SPAN = tl.constexpr(512)
NO_SCORE = tl.constexpr(-(2.0**126))
"""Finite, so that a span of which a query sees nothing changes nothing."""


class Launch(NamedTuple):
    rows: int
    warps: int
    stages: int


FULL_PASS = Launch(rows=128, warps=8, stages=3)
_PORTABLE_FULL_PASS = Launch(rows=128, warps=8, stages=2)
WIDE_HEAD = 256


def fitted(launch: Launch, heads: Heads, target: Target) -> Launch:
    """Wide heads leave room for fewer rows, and for fewer tiles in flight."""
    if heads.dim < WIDE_HEAD:
        return launch
    return Launch(launch.rows // 2, 4, 2) if target.is_hopper else Launch(32, 4, 1)


def host_tiles(layout: PackedLayout, rows: int) -> Tensor:
    """[tiles, 6]: a segment's five fields, and the offset in it of a tile of `rows` rows."""
    counts = [cdiv(segment.length, rows) for segment in layout.segments]
    segments = repeated(torch.tensor(layout.segments).view(-1, 5), torch.tensor(counts))
    return torch.cat([segments, runs([(0, count) for count in counts])[:, None] * rows], dim=1)


def segment_tiles(layout: PackedLayout, rows: int) -> Tensor:
    """On the device, those with the most keys first."""
    tiles = host_tiles(layout, rows)
    return to_device(
        tiles[(tiles[:, 3] + tiles[:, 5]).argsort(descending=True, stable=True)].int(), layout.device
    )


def _longest(layout: PackedLayout) -> int:
    return max((segment.prefix_length + segment.length for segment in layout.segments), default=0)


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
def sees(queries: tl.tensor, keys: tl.tensor, heads: tl.constexpr) -> tl.tensor:
    """Both are positions."""
    visible = keys <= queries
    if heads.window > 0:
        visible &= keys > queries - heads.window
    return visible


@triton.jit
def first_key(position: tl.tensor, heads: tl.constexpr) -> tl.tensor:
    """The position of the first key that the query at `position` sees."""
    return tl.maximum(position - (heads.window - 1), 0) if heads.window > 0 else 0


@triton.jit
def _start(rows: tl.constexpr, dim: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full([rows], NO_SCORE, tl.float32), zeros(rows, 16), zeros(rows, dim)


@triton.jit
def absorb(
    state: tl.tuple, scores: tl.tensor, v: tl.tensor, ones: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One online-softmax step. The denominator is a dot with ones, because tl.sum's order follows the layout."""
    top, total, weighted = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    decay = tl.exp2(top - new_top)[:, None]
    weights = tl.exp2(scores - new_top[:, None])
    total = tl.dot(weights.to(tl.bfloat16), ones, total * decay)
    return new_top, total, tl.dot(weights.to(tl.bfloat16), v, weighted * decay)


@triton.jit
def merging_factors(earlier_top: tl.tensor, later_top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(earlier_top, later_top)
    return top, tl.exp2(earlier_top - top), tl.exp2(later_top - top)


@triton.jit
def _merged(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top, earlier_factor, later_factor = merging_factors(earlier[0], later[0])
    total = earlier[1] * earlier_factor + later[1] * later_factor
    return top, total, earlier[2] * earlier_factor[:, None] + later[2] * later_factor[:, None]


@triton.jit
def _span_state(
    q: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    limits: tl.tuple,
    prefix_length: tl.tensor,
    skip: tl.tensor,
    heads: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`limits` are the first key, the first that some query may not see, and the end."""
    start, visible_to_all, end = limits
    values, ones = keys + heads.kv * heads.dim, tl.full([KEY_TILE, 16], 1.0, tl.bfloat16)
    state = _start(q.shape[0], heads.dim)
    for first in range(start, tl.minimum(visible_to_all, end), KEY_TILE):
        at = key_offsets(first + tl.arange(0, KEY_TILE), prefix_length, skip, heads)
        scores = tl.dot(q, tl.load(keys + at).T) * (heads.softmax_scale * LOG2_E)
        state = absorb(state, scores, tl.load(values + at), ones)
    for first in range(tl.maximum(visible_to_all, start), end, KEY_TILE):
        key_positions = first + tl.arange(0, KEY_TILE)
        at = key_offsets(tl.minimum(key_positions, end - 1), prefix_length, skip, heads)
        scores = tl.dot(q, tl.load(keys + at).T) * (heads.softmax_scale * LOG2_E)
        scores = tl.where(sees(positions[:, None], key_positions[None, :], heads), scores, float("-inf"))
        state = absorb(state, scores, tl.load(values + at), ones)
    return state[0], tl.max(state[1], 1), state[2]


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _full_pass_kernel(
    rotated: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
    has_spans: tl.constexpr,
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
    skip, positions = start - prefix_start - prefix_length, prefix_length + within
    visible_to_all = (prefix_length + offset + 1) // KEY_TILE * KEY_TILE
    end = prefix_length + tl.minimum(offset + block, length)
    # A tile or a span of which a query sees nothing leaves its sums as they are, so those behind a window can go.
    oldest = first_key(prefix_length + offset, heads) // KEY_TILE * KEY_TILE
    second_span = (oldest // KEY_SPAN + 1) * KEY_SPAN
    if heads.window > 0:
        visible_to_all = 0
    limits = (oldest, visible_to_all, tl.minimum(end, second_span))
    state = _span_state(q, keys, positions, limits, prefix_length, skip, heads)
    # The second set of sums takes registers, which short sequences would rather spend on a second program.
    if has_spans:
        for first in range(second_span, end, KEY_SPAN):
            later = (first, visible_to_all, tl.minimum(end, first + KEY_SPAN))
            state = _merged(state, _span_state(q, keys, positions, later, prefix_length, skip, heads))
    top, total, weighted = state
    at = out + (rows[:, None] * heads.query + head) * heads.dim + channels
    tl.store(at, weighted * (1.0 / total)[:, None], (within < length)[:, None])
    tl.store(log_totals + head.to(tl.int64) * tokens + rows, top + tl.log2(total), within < length)


def attend(
    rotated: Tensor, heads: Heads, layout: PackedLayout, target: Target = HOPPER
) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each softmax's denominator [heads, tokens]."""
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    log_totals = rotated.new_empty(heads.query, len(rotated), dtype=torch.float32)
    rows, warps, stages = fitted(FULL_PASS if target.is_hopper else _PORTABLE_FULL_PASS, heads, target)
    tiles = layout.derived(segment_tiles, rows)
    tensors = (rotated, tiles, out, log_totals)
    launch = target.options() | {"num_warps": warps, "num_stages": stages}
    has_spans = layout.derived(_longest) > KEY_SPAN.value
    _full_pass_kernel[(len(tiles) * heads.query,)](
        *tensors, len(rotated), heads, rows, has_spans, **launch, **STABLE
    )
    return out, log_totals
