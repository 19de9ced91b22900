"""Attention of new tokens over the paged cache, bit-equal to the full pass in attention.py.

Tiles are transposed, [keys, columns], so that no warp repeats another's work. A column is one query head of one new
token, so a sequence's tokens share each read of the cache. A state is a list: the greatest score, the weights'
total, and the parts of the output.

When few sequences are left, several programs share one. Each writes its spans' states as records, and the last to
finish merges them in order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.cache import MOST_SHARED_TASKS, DecodeBatch, KVCache
from fp4rl.backends.kernels.attention import (
    KEY_SPAN,
    KEY_TILE,
    NO_SCORE,
    WIDE_HEAD,
    first_key,
    merging_factors,
    sees,
)
from fp4rl.backends.kernels.cache_reading import load_part, locate
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.nvfp4_cache import PAGE_TOKENS, WIDE_POSITIONS
from fp4rl.backends.kernels.primitives import LOG2_E, STABLE, cache_pointer, cdiv, zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Heads
from fp4rl.recipes import CacheFormat

_RECORD_EXTRA = tl.constexpr(4)
"""Rows after a record's output: the greatest score, the total, and padding to a cache line."""


class TritonDecodingPlan(NamedTuple):
    """It changes speed, never a result."""

    sharers: int
    """Programs for each sequence and KV head."""
    records: int
    warps: int
    stages: int
    registers: int | None


class _Problem(NamedTuple):
    form: CacheFormat
    parts: int
    width: int
    """Of a part."""
    block: int
    """Columns in a program."""
    total_rows: int
    """Each warp takes the weights' total for itself."""
    records: int


@triton.jit
def _absorb(
    state: list[tl.tensor],
    queries: list[tl.tensor],
    stored: list[tl.tensor],
    first: tl.tensor,
    has_wide: tl.constexpr,
    problem: tl.constexpr,
    heads: tl.constexpr,
    target: tl.constexpr,
) -> list[tl.tensor]:
    form: tl.constexpr = problem.form
    entries, all_scales, pages, kv_head, prefix_length, last, own_last, oldest = stored
    keys, channels = first + tl.arange(0, KEY_TILE), tl.arange(0, problem.width)
    # Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
    position = tl.minimum(keys, last)
    if heads.window > 0:
        position = tl.maximum(position, oldest)
    place = tl.where(position < prefix_length, position, position + (-prefix_length & (PAGE_TOKENS - 1)))
    page_heads = tl.load(pages + place.to(tl.uint32) // PAGE_TOKENS) * (2 * heads.kv) + kv_head
    rows, scales = locate(entries, all_scales, page_heads, place & (PAGE_TOKENS - 1), heads.dim, form)
    is_wide = (position < WIDE_POSITIONS)[:, None] if has_wide else None
    scores = zeros(KEY_TILE, problem.block)
    for part in tl.static_range(tl.constexpr(problem.parts)):
        tile = load_part(rows[:, None], scales[:, None], is_wide, channels[None, :], part, form, target)
        scores = tl.dot(tile, queries[part], scores)
    if form != "bf16":
        scores *= tl.load(scales).to(tl.float32, bitcast=True)[:, None]
    scores = tl.where(
        sees(own_last, keys[:, None], heads), scores * (heads.softmax_scale * LOG2_E), float("-inf")
    )
    top = tl.maximum(state[0], tl.max(scores, 0))
    decay, weights = tl.exp2(state[0] - top)[None, :], tl.exp2(scores - top[None, :])
    ones = tl.full([tl.constexpr(problem.total_rows), KEY_TILE], 1.0, tl.bfloat16)
    absorbed = [top, tl.dot(ones, weights.to(tl.bfloat16), state[1] * decay)]
    rows, scales = locate(rows, scales, heads.kv, 0, heads.dim, form)
    if form != "bf16":
        weights *= tl.load(scales).to(tl.float32, bitcast=True)[:, None]
    is_wide = (position < WIDE_POSITIONS)[None, :] if has_wide else None
    for part in tl.static_range(tl.constexpr(problem.parts)):
        tile = load_part(rows[None, :], scales[None, :], is_wide, channels[:, None], part, form, target)
        absorbed += [tl.dot(tile, weights.to(tl.bfloat16), state[2 + part] * decay)]
    return absorbed


@triton.jit
def _empty(total_rows: tl.constexpr, problem: tl.constexpr) -> list[tl.tensor]:
    state = [tl.full([tl.constexpr(problem.block)], NO_SCORE, tl.float32), zeros(total_rows, problem.block)]
    for _ in tl.static_range(tl.constexpr(problem.parts)):
        state += [zeros(problem.width, problem.block)]
    return state


@triton.jit
def _merged(earlier: list[tl.tensor], later: list[tl.tensor], problem: tl.constexpr) -> list[tl.tensor]:
    top, earlier_factor, later_factor = merging_factors(earlier[0], later[0])
    state = [top]
    for index in tl.static_range(1, tl.constexpr(2 + problem.parts)):
        state += [earlier[index] * earlier_factor[None, :] + later[index] * later_factor[None, :]]
    return state


@triton.jit
def _span_state(
    span: tl.tensor,
    queries: list[tl.tensor],
    stored: list[tl.tensor],
    problem: tl.constexpr,
    heads: tl.constexpr,
    target: tl.constexpr,
) -> list[tl.tensor]:
    state, start = _empty(problem.total_rows, problem), span * KEY_SPAN
    end = tl.minimum(start + KEY_SPAN, stored[5] + 1)
    if heads.window > 0:
        start = tl.maximum(start, stored[7] // KEY_TILE * KEY_TILE)
    if problem.form == "nvfp4":  # noqa: SIM102 (Triton decides this one when compiling)
        if start == 0:
            state = _absorb(state, queries, stored, 0, True, problem, heads, target)
            start += KEY_TILE
    for first in range(start, end, KEY_TILE):
        state = _absorb(state, queries, stored, first, False, problem, heads, target)
    return state


@triton.jit
def _record_pointers(records: tl.tensor, index: tl.tensor, problem: tl.constexpr) -> list[tl.tensor]:
    """In a state's order."""
    dim: tl.constexpr = problem.parts * problem.width
    members = records + index * ((dim + _RECORD_EXTRA) * problem.block) + tl.arange(0, problem.block)
    pointers = [members + dim * problem.block, members[None, :] + (dim + 1) * problem.block]
    for part in tl.static_range(tl.constexpr(problem.parts)):
        rows = part * problem.width + tl.arange(0, problem.width)[:, None]
        pointers += [members[None, :] + rows * problem.block]
    return pointers


@triton.jit
def _store_record(
    state: list[tl.tensor], records: tl.tensor, index: tl.tensor, problem: tl.constexpr
) -> None:
    pointers = _record_pointers(records, index, problem)
    for field in tl.static_range(tl.constexpr(2 + problem.parts)):
        tl.store(pointers[field], tl.max(state[1], 0, keep_dims=True) if field == 1 else state[field])


@triton.jit
def _merged_records(records: tl.tensor, count: tl.tensor, problem: tl.constexpr) -> list[tl.tensor]:
    state = _empty(1, problem)
    for index in tl.range(count, num_stages=4):
        record = [tl.load(at, cache_modifier=".cg") for at in _record_pointers(records, index, problem)]
        state = _merged(state, record, problem)
    return state


@triton.jit
def _store_result(state: list[tl.tensor], at: tl.tensor, present: tl.tensor, problem: tl.constexpr) -> None:
    inverse = (1.0 / tl.max(state[1], 0))[None, :]
    for part in tl.static_range(tl.constexpr(problem.parts)):
        tl.store(at + part * problem.width, state[2 + part] * inverse, present)


@Launcher
@triton.jit(
    do_not_specialize=["layer", "table_stride"],
    do_not_specialize_on_alignment=["prefix_lengths", "positions", "starts"],
)
def _decoding_kernel(
    rotated: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    arrivals: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    table_stride: tl.tensor,
    page_table: tl.tensor,
    prefix_lengths: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    problem: tl.constexpr,
    heads: tl.constexpr,
    target: tl.constexpr,
) -> None:
    group: tl.constexpr = heads.query // heads.kv
    sequence, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    column = tl.program_id(1) * problem.block + tl.arange(0, problem.block)[None, :]
    if starts is None:
        row, member, present = sequence, column, column < group
        last = tl.load(positions + sequence).to(tl.int32)
        own_last = last
        oldest = first_key(last, heads)
    else:
        start, end = tl.load(starts + sequence).to(tl.int32), tl.load(starts + sequence + 1).to(tl.int32)
        if tl.program_id(1) * problem.block >= (end - start) * group:
            return
        row, member = start + column // group, column % group
        present = row < end
        last = tl.load(positions + end - 1).to(tl.int32)
        own_last = tl.load(positions + tl.minimum(row, end - 1)).to(tl.int32)
        oldest = first_key(tl.load(positions + start).to(tl.int32), heads)
    channels = (kv_head * group + member) * heads.dim + tl.arange(0, problem.width)[:, None]
    own = rotated + row * ((heads.query + 2 * heads.kv) * heads.dim) + channels
    queries = []
    for part in tl.static_range(tl.constexpr(problem.parts)):
        queries += [tl.load(own + part * problem.width, present, 0.0)]
    stored = [
        cache_pointer(addresses + 2 * layer, tl.bfloat16 if problem.form == "bf16" else tl.uint16),
        cache_pointer(addresses + 2 * layer + 1, tl.int32),
        page_table + sequence * table_stride,
        kv_head,
        tl.load(prefix_lengths + sequence).to(tl.int32),
        last,
        own_last,
        oldest,
    ]
    results = out + row * (heads.query * heads.dim) + channels
    first_span, spans = oldest // KEY_SPAN, last // KEY_SPAN + 1
    if records is None:
        state = _empty(problem.total_rows, problem)
        for span in range(first_span, spans):
            state = _merged(state, _span_state(span, queries, stored, problem, heads, target), problem)
        _store_result(state, results, present, problem)
    else:
        task = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        records += task * (problem.records * (heads.dim + _RECORD_EXTRA) * problem.block)
        # The first record takes the spans for which there is no room.
        count = tl.minimum(spans - first_span, problem.records)
        for index in range(tl.program_id(2), count, tl.num_programs(2)):
            state, final = _empty(problem.total_rows, problem), index + spans - count
            for span in range(tl.where(index == 0, first_span, final), final + 1):
                state = _merged(state, _span_state(span, queries, stored, problem, heads, target), problem)
            if count == 1:
                _store_result(state, results, present, problem)
            else:
                _store_record(state, records, index, problem)
        if count > 1 and tl.program_id(2) < count:
            tl.debug_barrier()
            if tl.atomic_add(arrivals + task, 1) == tl.minimum(count, tl.num_programs(2)) - 1:
                tl.store(arrivals + task, 0)
                _store_result(_merged_records(records, count, problem), results, present, problem)


def most_records(tasks: int) -> int:
    """For each task, so that all records together stay within a few dozen megabytes."""
    return min(max(2 * MOST_SHARED_TASKS // tasks, 1), 64)


def column_blocks(heads: Heads, longest_run: int) -> tuple[int, int]:
    """How many columns a program takes, and how many such blocks a sequence's KV head can need."""
    group = heads.query // heads.kv
    size = 8 if longest_run == 1 else 16
    return size, cdiv(longest_run * group, size)


@functools.lru_cache(1024)
def choose_plan(tasks: int, form: CacheFormat, dim: int, processors: int) -> TritonDecodingPlan:
    """From timings on an H200, without a window."""
    sharers = 8 if tasks <= processors else 1
    plan = TritonDecodingPlan(sharers, most_records(tasks), warps=2, stages=5, registers=None)
    if form == "nvfp4":
        # Each warp takes 16 channels of a quarter.
        plan = plan._replace(warps=dim // 64, stages=3)
    if dim >= WIDE_HEAD:
        # Not timed. It is what fits into shared memory.
        return plan._replace(stages=2)
    if tasks <= 4 * processors:
        # With a deep pipeline of BF16 tiles, only three programs fit on a multiprocessor.
        return plan._replace(stages=3) if form == "bf16" and tasks > 3 * processors else plan
    # Many programs hide latency better than a deep pipeline does, and both do not fit.
    return plan._replace(stages=3 if form == "fp8" and dim > 64 else plan.stages, registers=128)


def attend_cached(
    rotated: Tensor,
    cache: KVCache,
    batch: DecodeBatch,
    target: Target = HOPPER,
    plan: TritonDecodingPlan | None = None,
) -> Tensor:
    heads = cache.heads
    block, blocks = column_blocks(heads, batch.longest_run)
    grid = (len(batch.page_table) * heads.kv, blocks)
    if plan is None:
        # Most runs are short, and the programs for their further blocks end at once.
        tasks = grid[0] * blocks if batch.runs is None else grid[0]
        plan = choose_plan(tasks, cache.format, heads.dim, multiprocessors(rotated.device))
        if batch.runs is not None:
            plan = plan._replace(records=most_records(grid[0] * blocks), registers=None)
    parts = 4 if cache.is_nvfp4 else 2
    is_shared = plan.sharers > 1
    records_per_task = plan.records if is_shared else 0
    problem = _Problem(cache.format, parts, heads.dim // parts, block, 16 * plan.warps, records_per_task)
    out = rotated.new_empty(len(rotated), heads.query, heads.dim, dtype=torch.bfloat16)
    record_shape = (*grid, plan.records, heads.dim + _RECORD_EXTRA.value, block)
    records = rotated.new_empty(record_shape, dtype=torch.float32) if is_shared else None
    pages = (cache.table.addresses, cache.layer, batch.page_table.stride(0), batch.page_table)
    places = (batch.prefix_lengths, batch.positions, None if batch.runs is None else batch.runs.starts)
    launch = STABLE | target.options() | {"num_warps": plan.warps, "num_stages": plan.stages}
    launch["maxnreg"] = plan.registers
    _decoding_kernel[(*grid, plan.sharers)](
        rotated, out, records, cache.table.arrivals, *pages, *places, problem, heads, target, **launch
    )
    return out
