"""Gated DeltaNet's recurrence. backends/states.py describes its chunks, and the reference has the formulas.

Decoding, prefill and the learner launch the same kernels, with tiles of one shape. A token that is not there
yet is a row of zeros, and no row's result depends on a later one. So all three give the same bits.

A page holds each FP32 state as two planes of 16 bits. The first is the state rounded to BF16, which is all that the
products read. The second is what the rounding left, and is read only when the state advances.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import states
from fp4rl.backends.kernels.convolution import mix
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import (
    STABLE,
    as_bits,
    as_float,
    await_inputs,
    cache_pointer,
    cdiv,
)
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.states import StateCache, StatePlan, recent_width

HEAD_SIZES = (32, 64, 128)
CHUNK = tl.constexpr(states.CHUNK)
RECENT = tl.constexpr(states.RECENT)
HEADER_WORDS = tl.constexpr(states.HEADER_WORDS)
_SPARE_CHUNKS = tl.constexpr(states.RECENT // states.CHUNK + 1)
_MOST_VALUE_CHANNELS = 64
_COPIED_CHANNELS = 2048
# From timings on an H200. With these limits, more programs fit on a multiprocessor.
_SYSTEMS_REGISTERS, _DECODING_REGISTERS = 128, 168


class Sizes(NamedTuple):
    """What the kernels need of DeltaHeads, as plain numbers."""

    key_heads: int
    value_heads: int
    dim: int
    block: int
    """A program's share of a head's value channels."""
    channels: int
    recent_width: int

    @classmethod
    def of(cls, heads: DeltaHeads) -> "Sizes":
        block = min(heads.value_dim, _MOST_VALUE_CHANNELS)
        return cls(
            heads.key_heads, heads.value_heads, heads.key_dim, block, heads.channels, recent_width(heads)
        )

    @property
    def programs(self) -> int:
        """For each run of rows."""
        return self.value_heads * self.dim // self.block


@triton.jit
def pair_decays(logs: tl.tensor) -> tl.tensor:
    """[later, earlier]: what is left of a token at each later one, from the chunk's summed log-decays."""
    order = tl.arange(0, logs.shape[0])
    return tl.exp(tl.where(order[:, None] >= order[None, :], logs[:, None] - logs[None, :], float("-inf")))


@triton.jit
def unit_inverse(couplings: tl.tensor) -> tl.tensor:
    """The inverse of I + the strictly lower triangle, by doubling the diagonal blocks that are already inverted.

    A series of powers would take fewer products, but cancels badly when a chunk's keys repeat.
    """
    size: tl.constexpr = couplings.shape[0]
    rows, columns = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse = tl.where(
        rows == columns, 1.0, tl.where((rows == columns + 1) & (rows % 2 == 1), -couplings, 0.0)
    )
    for level in tl.static_range(1, 6):
        if (1 << level) < size:
            joins = (rows > columns) & ((rows ^ columns) >> level == 1)
            inverse -= tl.dot(tl.dot(inverse, tl.where(joins, couplings, 0.0)), inverse)
    return inverse


class _Run(NamedTuple):
    """A row of StateRuns.table, and where its page lies."""

    start: tl.tensor
    length: tl.tensor
    position: tl.tensor
    settled: tl.tensor
    header: tl.tensor
    recent: tl.tensor


@triton.jit
def _read_run(table: tl.tensor, addresses: tl.tensor, sizes: tl.constexpr) -> _Run:
    at = table + tl.program_id(0) * 5
    page = tl.load(at + 3).to(tl.int64)
    words: tl.constexpr = HEADER_WORDS + sizes.value_heads * sizes.dim * sizes.dim
    header = cache_pointer(addresses, tl.int32) + page * words
    recent = cache_pointer(addresses + 1, tl.bfloat16) + page * (RECENT * sizes.recent_width)
    return _Run(tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 4), header, recent)


@triton.jit
def _chunk_tokens(
    run: _Run, first: tl.tensor, mixed: tl.tensor, sizes: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each token's row, whether it exists, whether it is new, and where its keys lie. Its values follow those."""
    positions = first + tl.arange(0, CHUNK)
    rows, present = run.start + positions - run.position, positions < run.position + run.length
    new = mixed + rows * sizes.channels + sizes.key_heads * sizes.dim
    cached = run.recent + positions % RECENT * sizes.recent_width + sizes.channels
    keys = tl.multiple_of(tl.where(positions < run.position, cached, new), 16)
    return rows, present, present & (positions >= run.position), keys


@triton.jit
def _system_index(run: _Run, chunk: tl.tensor, head: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    """Runs start at rising rows, and each has at most so many more chunks than its rows fill."""
    return (run.start // CHUNK + _SPARE_CHUNKS * tl.program_id(0) + chunk) * sizes.value_heads + head


@Launcher
@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["table", "log_rate", "decay_bias"])
def _systems_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    log_rate: tl.tensor,
    decay_bias: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    sizes: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """All that a chunk needs but the state and the values, for one key head's value heads.

    Its two matrices turn the errors into the updates, and those into the outputs. Its two factors are what is left
    of the state at each token, and of each token at the chunk's end.
    """
    await_inputs(target)
    run = _read_run(table, addresses + 2 * layer, sizes)
    if run.length == 0:
        return
    first = tl.load(run.header, run.position > 0, 0) + tl.program_id(1) * CHUNK
    if first >= run.position + run.length:
        return
    rows, present, is_new, keys = _chunk_tokens(run, first, mixed, sizes)
    channels = tl.program_id(2) * sizes.dim + tl.arange(0, sizes.dim)[None, :]
    k = tl.load(keys[:, None] + channels, present[:, None], 0.0)
    overlaps = tl.dot(k, k.T)
    scores = tl.dot(tl.load(mixed + rows[:, None] * sizes.channels + channels, is_new[:, None], 0.0), k.T)
    cached_gates = keys + (sizes.key_heads + sizes.value_heads) * sizes.dim
    own_gates = tl.where(is_new, gates + rows * (2 * sizes.value_heads), cached_gates)
    order = tl.arange(0, CHUNK)
    group: tl.constexpr = sizes.value_heads // sizes.key_heads
    for head in range(tl.program_id(2) * group, (tl.program_id(2) + 1) * group):
        strengths = tl.sigmoid(tl.load(own_gates + head, present, 0.0).to(tl.float32))
        logits = tl.load(own_gates + sizes.value_heads + head, present, 0.0).to(tl.float32)
        logits += tl.load(decay_bias + head).to(tl.bfloat16).to(tl.float32)
        softplus = tl.maximum(logits, 0.0) + tl.log(1 + tl.exp(-tl.abs(logits)))
        logs = tl.cumsum(-tl.exp(tl.load(log_rate + head)) * softplus, 0)
        decays = pair_decays(logs)
        inverse = unit_inverse(strengths[:, None] * decays * overlaps)
        index = _system_index(run, tl.program_id(1), head, sizes)
        at = matrices + index * (2 * CHUNK * CHUNK) + order[:, None] * CHUNK + order[None, :]
        tl.store(at, inverse * strengths[None, :])
        tl.store(at + CHUNK * CHUNK, decays * scores)
        tl.store(factors + index * (2 * CHUNK) + order, tl.exp(logs))
        # No log-decay is above 0, so the last sum is the least.
        tl.store(factors + index * (2 * CHUNK) + CHUNK + order, tl.exp(tl.min(logs) - logs))


@triton.jit
def _rounded(state: tl.tensor) -> tl.tensor:
    """Half-way cases go up, so that the low 16 bits, read as a signed number, are always what is missing."""
    return ((as_bits(state) + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _state_block(run: _Run, block: tl.tensor, sizes: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its value head, its value channels, and where its rounded plane lies."""
    channels = (block * sizes.block + tl.arange(0, sizes.block))[:, None]
    planes = (run.header + HEADER_WORDS).to(tl.pointer_type(tl.bfloat16))
    high = planes + channels * sizes.dim + tl.arange(0, sizes.dim)[None, :]
    return block * sizes.block // sizes.dim, channels, high


@triton.jit
def _queries_and_keys(
    tokens: tl.tuple, mixed: tl.tensor, block: tl.tensor, sizes: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows, present, is_new, keys = tokens
    key_head = block * sizes.block // sizes.dim // (sizes.value_heads // sizes.key_heads)
    channels = key_head * sizes.dim + tl.arange(0, sizes.dim)[None, :]
    q = tl.load(mixed + rows[:, None] * sizes.channels + channels, is_new[:, None], 0.0)
    return q, tl.load(keys[:, None] + channels, present[:, None], 0.0)


@triton.jit
def _read_state(
    rounded: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    tokens: tl.tuple,
    systems: tl.tuple,
    index: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    sizes: tl.constexpr,
) -> tl.tensor:
    """Writes a chunk's outputs for a block of value `channels`, and returns its updates."""
    rows, present, is_new, keys = tokens
    matrices, factors = systems
    order = tl.arange(0, CHUNK)
    v = tl.load(keys[None, :] + sizes.key_heads * sizes.dim + channels, present[None, :], 0.0)
    transposed = matrices + index * (2 * CHUNK * CHUNK) + order[None, :] * CHUNK + order[:, None]
    to_updates, to_outputs = tl.load(transposed), tl.load(transposed + CHUNK * CHUNK)
    kept = tl.load(factors + index * (2 * CHUNK) + order)[None, :]
    errors = v.to(tl.float32) - kept * tl.dot(rounded, k.T)
    updates = tl.dot(errors.to(tl.bfloat16), to_updates)
    result = tl.dot(updates.to(tl.bfloat16), to_outputs, kept * tl.dot(rounded, q.T))
    tl.store(out + rows[None, :] * (sizes.value_heads * sizes.dim) + channels, result, is_new[None, :])
    return updates


@triton.jit
def _advance(
    run: _Run,
    reached: tl.tensor,
    block: tl.tensor,
    mixed: tl.tensor,
    systems: tl.tuple,
    out: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """Takes one block of the state through all of a run's chunks."""
    head, channels, high = _state_block(run, block, sizes)
    low = high + sizes.value_heads * sizes.dim * sizes.dim
    end, boundary = run.position + run.length, run.settled // CHUNK * CHUNK
    rounded = tl.load(high, reached > 0, 0.0)
    missing = tl.load(low, reached > 0, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
    state = as_float(as_bits(rounded.to(tl.float32)) + missing)
    for first in range(reached, end, CHUNK):
        tokens = _chunk_tokens(run, first, mixed, sizes)
        q, k = _queries_and_keys(tokens, mixed, block, sizes)
        index = _system_index(run, (first - reached) // CHUNK, head, sizes)
        updates = _read_state(rounded, q, k, tokens, systems, index, out, channels, sizes)
        if (first + CHUNK < end) | (first + CHUNK == boundary):
            factors = systems[1] + index * (2 * CHUNK)
            written = (updates * tl.load(factors + CHUNK + tl.arange(0, CHUNK))[None, :]).to(tl.bfloat16)
            state = tl.dot(written, k, state * tl.load(factors + CHUNK - 1))
            rounded = _rounded(state)
            if first + CHUNK == boundary:
                tl.store(high, rounded)
                tl.store(low, as_bits(state).to(tl.int16).to(tl.bfloat16, bitcast=True))


@Launcher
@triton.jit(do_not_specialize=["layer", "blocks"], do_not_specialize_on_alignment=["table"])
def _recurrence_kernel(
    mixed: tl.tensor,
    systems: tl.tuple,
    out: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    sizes: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """A program takes some `blocks` of one head's value channels.

    Tiles are [value channels, tokens or key channels], so that each product's result is the next one's left side.
    """
    await_inputs(target)
    run = _read_run(table, addresses + 2 * layer, sizes)
    if run.length == 0:
        return
    reached, first_block = tl.load(run.header, run.position > 0, 0), tl.program_id(1) * blocks
    if (run.position + run.length > reached + CHUNK) | (run.settled >= reached + CHUNK):
        for block in range(first_block, first_block + blocks):
            _advance(run, reached, block, mixed, systems, out, sizes)
    else:
        # Most decoding steps only read the state, and the next blocks load meanwhile.
        tokens = _chunk_tokens(run, reached, mixed, sizes)
        q, k = _queries_and_keys(tokens, mixed, first_block, sizes)
        for block in tl.range(first_block, first_block + blocks, num_stages=3):
            head, channels, high = _state_block(run, block, sizes)
            index = _system_index(run, 0, head, sizes)
            _read_state(tl.load(high, reached > 0, 0.0), q, k, tokens, systems, index, out, channels, sizes)


@Launcher
@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["table"])
def _remember_kernel(
    qkv: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    stride: tl.constexpr,
    sizes: tl.constexpr,
    span: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """Writes a run's last tokens to its page. It is a launch of its own, since many programs read what it replaces."""
    await_inputs(target)
    run = _read_run(table, addresses + 2 * layer, sizes)
    offset = run.length - 1 - tl.program_id(1)
    if (offset < 0) | (run.settled == 0):
        return
    keys: tl.constexpr = sizes.key_heads * sizes.dim
    row, channels = run.start + offset, tl.program_id(2) * span + tl.arange(0, span)
    place = run.recent + (run.position + offset) % RECENT * sizes.recent_width + channels
    present = channels < sizes.channels
    tl.store(place, tl.load(qkv + row * stride + channels, present), present)
    present = channels < sizes.channels - keys
    keys_and_values = tl.load(mixed + row * sizes.channels + keys + channels, present)
    tl.store(place + sizes.channels, keys_and_values, present)
    present = channels < 2 * sizes.value_heads
    own_gates = tl.load(gates + row * (2 * sizes.value_heads) + channels, present)
    tl.store(place + (2 * sizes.channels - keys), own_gates, present)
    if (tl.program_id(1) == 0) & (tl.program_id(2) == 0):
        tl.store(run.header, run.settled // CHUNK * CHUNK)


def delta_rule_cached(
    inputs: DeltaInputs, cache: StateCache, plan: StatePlan, target: Target = HOPPER
) -> Tensor:
    heads = cache.heads
    sizes = Sizes.of(heads)
    mixed = mix(inputs, plan.sources, heads, cache, target)
    gates = inputs.gates.contiguous()
    out = mixed.new_zeros(len(mixed), heads.outputs)
    launch = STABLE | target.options(overlapped=True) | {"num_stages": 1}
    for table, longest in plan.stages:
        pages = (table, cache.table.addresses, cache.layer)
        shape = (
            len(mixed) // states.CHUNK + _SPARE_CHUNKS.value * len(table),
            heads.value_heads,
            2,
            states.CHUNK,
        )
        systems = (mixed.new_empty(*shape, states.CHUNK), mixed.new_empty(shape, dtype=torch.float32))
        grid = (len(table), cdiv(longest + states.RECENT - 1, states.CHUNK), heads.key_heads)
        parameters = (inputs.log_rate, inputs.decay_bias)
        _systems_kernel[grid](
            mixed,
            gates,
            *parameters,
            *systems,
            *pages,
            sizes,
            target,
            num_warps=1,
            maxnreg=_SYSTEMS_REGISTERS,
            **launch,
        )
        decodes_many = longest <= states.CHUNK and len(table) >= states.MANY_RUNS
        blocks, registers = (sizes.dim // sizes.block, _DECODING_REGISTERS) if decodes_many else (1, None)
        _recurrence_kernel[(len(table), sizes.programs // blocks)](
            mixed, systems, out, blocks, *pages, sizes, target, maxnreg=registers, **launch
        )
        grid = (len(table), min(longest, states.RECENT), cdiv(heads.channels, _COPIED_CHANNELS))
        constants = (inputs.qkv.stride(0), sizes, _COPIED_CHANNELS, target)
        _remember_kernel[grid](inputs.qkv, mixed, gates, *pages, *constants, **launch)
    return out
