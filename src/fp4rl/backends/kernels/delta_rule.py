"""Gated DeltaNet's recurrence. backends/states.py describes its chunks, and the reference has the formulas.

Decoding, prefill and the learner launch one compiled kernel, with tiles of one shape. A token that is not there yet
is a row of zeros, and no row's result depends on a later one. So all three give the same bits.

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
from fp4rl.backends.kernels.primitives import STABLE, as_bits, as_float, cache_pointer, cdiv
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.states import StateCache, StatePlan, recent_width

HEAD_SIZES = (32, 64, 128)
CHUNK = tl.constexpr(states.CHUNK)
RECENT = tl.constexpr(states.RECENT)
HEADER_WORDS = tl.constexpr(states.HEADER_WORDS)
_MOST_VALUE_CHANNELS = 64
_COPIED_CHANNELS = 2048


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
def own_channels(sizes: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's value head, that head's channels among the keys, and its own among the values."""
    head = tl.program_id(1) * sizes.block // sizes.dim
    keys = head // (sizes.value_heads // sizes.key_heads) * sizes.dim + tl.arange(0, sizes.dim)[None, :]
    return head, keys, tl.program_id(1) * sizes.block + tl.arange(0, sizes.block)[None, :]


@triton.jit
def state_offsets(sizes: tl.constexpr) -> tl.tensor:
    """A program's part of a state, [key channels, value channels], lies in one piece."""
    within = tl.arange(0, sizes.dim)[:, None] * sizes.block + tl.arange(0, sizes.block)[None, :]
    return tl.program_id(1) * (sizes.dim * sizes.block) + within


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))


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


@triton.jit
def advanced(state: tl.tensor, k: tl.tensor, updates: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """The state after a chunk."""
    # No log-decay is above 0, so the last sum is the least.
    last = tl.min(logs)
    written = (tl.exp(last - logs)[:, None] * updates).to(tl.bfloat16)
    return tl.dot(k.T, written, state * tl.exp(last))


@triton.jit
def _high_plane(state: tl.tensor) -> tl.tensor:
    return ((as_bits(state) + 0x8000) >> 16).to(tl.int16)


@triton.jit
def _either(new: tl.tensor, cached: tl.tensor, is_new: tl.tensor, is_cached: tl.tensor) -> tl.tensor:
    return tl.where(is_new, tl.load(new, is_new, 0.0), tl.load(cached, is_cached, 0.0))


@triton.jit
def _read_run(table: tl.tensor) -> tuple[tl.tensor, ...]:
    at = table + tl.program_id(0) * 5
    return (
        tl.load(at).to(tl.int64),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3).to(tl.int64),
        tl.load(at + 4),
    )


@triton.jit
def _own_page(addresses: tl.tensor, page: tl.tensor, sizes: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its header and its recent tokens."""
    header = cache_pointer(addresses, tl.int32) + page * (
        HEADER_WORDS + sizes.value_heads * sizes.dim * sizes.dim
    )
    return header, cache_pointer(addresses + 1, tl.bfloat16) + page * (RECENT * sizes.recent_width)


@Launcher
@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["table", "log_rate", "decay_bias"])
def _recurrence_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    log_rate: tl.tensor,
    decay_bias: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    start, length, position, page, settled = _read_run(table)
    if length == 0:
        return
    keys: tl.constexpr = sizes.key_heads * sizes.dim
    plane: tl.constexpr = sizes.value_heads * sizes.dim * sizes.dim
    head, key_channels, value_channels = own_channels(sizes)
    header, recent = _own_page(addresses + 2 * layer, page, sizes)
    reached = tl.load(header, position > 0, 0)
    end, boundary = position + length, settled // CHUNK * CHUNK
    stored = (header + HEADER_WORDS).to(tl.pointer_type(tl.int16)) + state_offsets(sizes)
    advances = (end > reached + CHUNK) | (boundary > reached)
    high = tl.load(stored, reached > 0, 0).to(tl.int32)
    state = as_float((high << 16) + tl.load(stored + plane, (reached > 0) & advances, 0).to(tl.int32))
    rate = tl.exp(tl.load(log_rate + head))
    bias = tl.load(decay_bias + head).to(tl.bfloat16).to(tl.float32)
    for first in range(reached, end, CHUNK):
        positions = first + tl.arange(0, CHUNK)
        is_cached, is_new = positions < position, (positions >= position) & (positions < end)
        rows = start + positions - position
        cached = recent + positions % RECENT * sizes.recent_width + sizes.channels
        own_gates, cached_gates = (
            gates + rows * (2 * sizes.value_heads) + head,
            cached + (sizes.channels - keys) + head,
        )
        strengths = tl.sigmoid(_either(own_gates, cached_gates, is_new, is_cached).to(tl.float32))
        logits = (
            _either(own_gates + sizes.value_heads, cached_gates + sizes.value_heads, is_new, is_cached).to(
                tl.float32
            )
            + bias
        )
        softplus = tl.maximum(logits, 0.0) + tl.log(1 + tl.exp(-tl.abs(logits)))
        logs = tl.cumsum(tl.where(positions < end, -rate * softplus, 0.0), 0)
        new, old = (mixed + rows * sizes.channels)[:, None], cached[:, None]
        q = tl.load(new + key_channels, is_new[:, None], 0.0)
        k = _either(new + keys + key_channels, old + key_channels, is_new[:, None], is_cached[:, None])
        v = _either(
            new + 2 * keys + value_channels, old + keys + value_channels, is_new[:, None], is_cached[:, None]
        )
        rounded = _high_plane(state).to(tl.bfloat16, bitcast=True)
        decays, kept = pair_decays(logs), tl.exp(logs)[:, None]
        inverse = unit_inverse(strengths[:, None] * decays * tl.dot(k, k.T))
        updates = tl.dot(inverse, strengths[:, None] * (v.to(tl.float32) - kept * tl.dot(k, rounded)))
        result = kept * tl.dot(q, rounded) + product(decays * tl.dot(q, k.T), updates)
        tl.store(
            out + rows[:, None] * (sizes.value_heads * sizes.dim) + value_channels, result, is_new[:, None]
        )
        if (first + CHUNK < end) | (first + CHUNK == boundary):
            state = advanced(state, k, updates, logs)
            if first + CHUNK == boundary:
                tl.store(stored, _high_plane(state))
                tl.store(stored + plane, as_bits(state).to(tl.int16))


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
) -> None:
    """Writes a run's last tokens to its page. It is a launch of its own, since many programs read what it replaces."""
    start, length, position, page, settled = _read_run(table)
    offset = length - 1 - tl.program_id(1)
    if (offset < 0) | (settled == 0):
        return
    keys: tl.constexpr = sizes.key_heads * sizes.dim
    header, recent = _own_page(addresses + 2 * layer, page, sizes)
    row, channels = start + offset, tl.program_id(2) * span + tl.arange(0, span)
    place = recent + (position + offset) % RECENT * sizes.recent_width + channels
    present = channels < sizes.channels
    tl.store(place, tl.load(qkv + row * stride + channels, present), present)
    present = channels < sizes.channels - keys
    tl.store(
        place + sizes.channels, tl.load(mixed + row * sizes.channels + keys + channels, present), present
    )
    present = channels < 2 * sizes.value_heads
    own_gates = tl.load(gates + row * (2 * sizes.value_heads) + channels, present)
    tl.store(place + (2 * sizes.channels - keys), own_gates, present)
    if (tl.program_id(1) == 0) & (tl.program_id(2) == 0):
        tl.store(header, settled // CHUNK * CHUNK)


def delta_rule_cached(
    inputs: DeltaInputs, cache: StateCache, plan: StatePlan, target: Target = HOPPER
) -> Tensor:
    heads = cache.heads
    sizes = Sizes.of(heads)
    mixed = mix(inputs, plan.sources, heads, cache, target)
    gates = inputs.gates.contiguous()
    out = torch.zeros_like(mixed[:, : heads.outputs], memory_format=torch.contiguous_format)
    for table, longest in plan.stages:
        pages = (table, cache.table.addresses, cache.layer)
        _recurrence_kernel[(len(table), sizes.programs)](
            mixed,
            gates,
            inputs.log_rate,
            inputs.decay_bias,
            out,
            *pages,
            sizes,
            num_warps=8,
            num_stages=1,
            **STABLE,
            **target.options(),
        )
        grid = (len(table), min(longest, states.RECENT), cdiv(heads.channels, _COPIED_CHANNELS))
        _remember_kernel[grid](
            inputs.qkv,
            mixed,
            gates,
            *pages,
            inputs.qkv.stride(0),
            sizes,
            _COPIED_CHANNELS,
            **target.options(),
        )
    return out
