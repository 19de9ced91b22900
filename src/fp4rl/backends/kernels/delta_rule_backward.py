"""Gradients of Gated DeltaNet over packed families. Sums have a fixed order, so they repeat bit for bit.

A first kernel makes the state at the start of each chunk again. A second walks the chunks backwards, carrying the
state's gradient. These chunks count from a segment's start, so a continuation goes on from its prefix's last token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.convolution import mix, mix_backward
from fp4rl.backends.kernels.delta_rule import (
    Sizes,
    advanced,
    own_channels,
    pair_decays,
    product,
    state_offsets,
    unit_inverse,
)
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import cdiv, zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.layout import PackedLayout, to_device
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.reference.delta_rule import gate_values
from fp4rl.backends.states import family_plan

CHUNK = tl.constexpr(32)


class _Segments(NamedTuple):
    table: Tensor
    """int32 [prefixes then continuations, 6]: first row, rows, first chunk, parent or -1, first child, children."""
    chunks: int


def _segments(layout: PackedLayout) -> _Segments:
    parents = [-1] * len(layout.prefixes) + layout.parents()
    table = []
    chunks = 0
    for index, segment in enumerate(layout.prefixes + layout.continuations):
        children = parents.count(index) if index < len(layout.prefixes) else 0
        first_child = parents.index(index) if children else 0
        table.append((segment.start, segment.length, chunks, parents[index], first_child, children))
        chunks += cdiv(segment.length, CHUNK.value)
    return _Segments(to_device(torch.tensor(table, dtype=torch.int32), layout.device), chunks)


class _Tensors(NamedTuple):
    mixed: Tensor
    strengths: Tensor
    log_decays: Tensor
    table: Tensor
    states: Tensor
    """BF16, at the start of each chunk."""
    carries: Tensor
    """FP32, for each segment: a prefix's last state, or the gradient of a continuation's first."""


@triton.jit
def _chunk(
    tensors: _Tensors, rows: tl.tensor, present: tl.tensor, sizes: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its keys, values, strengths and summed log-decays."""
    keys: tl.constexpr = sizes.key_heads * sizes.dim
    head, key_channels, value_channels = own_channels(sizes)
    at = (tensors.mixed + rows * sizes.channels)[:, None]
    k = tl.load(at + keys + key_channels, present[:, None], 0.0)
    v = tl.load(at + 2 * keys + value_channels, present[:, None], 0.0).to(tl.float32)
    strengths = tl.load(tensors.strengths + rows * sizes.value_heads + head, present, 0.0)[:, None]
    return (
        k,
        v,
        strengths,
        tl.cumsum(tl.load(tensors.log_decays + rows * sizes.value_heads + head, present, 0.0), 0),
    )


@triton.jit
def _state_at(states: tl.tensor, index: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    return (
        states + tl.cast(index, tl.int64) * (sizes.value_heads * sizes.dim * sizes.dim) + state_offsets(sizes)
    )


@Launcher
@triton.jit(do_not_specialize=["first_segment"])
def _states_kernel(tensors: _Tensors, first_segment: tl.tensor, sizes: tl.constexpr) -> None:
    segment = first_segment + tl.program_id(0)
    at = tensors.table + segment * 6
    start, length, first_chunk, parent = (
        tl.load(at).to(tl.int64),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
    )
    state = tl.load(_state_at(tensors.carries, parent, sizes), parent >= 0, 0.0)
    for chunk in range(tl.cdiv(length, CHUNK)):
        tl.store(_state_at(tensors.states, first_chunk + chunk, sizes), state)
        offsets = chunk * CHUNK + tl.arange(0, CHUNK)
        k, v, strengths, logs = _chunk(tensors, start + offsets, offsets < length, sizes)
        inverse = unit_inverse(strengths * pair_decays(logs) * tl.dot(k, k.T))
        updates = tl.dot(inverse, strengths * (v - tl.exp(logs)[:, None] * product(k, state)))
        state = advanced(state, k, updates, logs)
    tl.store(_state_at(tensors.carries, segment, sizes), state, tl.load(at + 5) > 0)


@Launcher
@triton.jit(do_not_specialize=["first_segment"])
def _gradients_kernel(
    tensors: _Tensors,
    gradient: tl.tensor,
    mixed_gradient: tl.tensor,
    paired_partials: tl.tensor,
    gate_partials: tl.tensor,
    first_segment: tl.tensor,
    sizes: tl.constexpr,
) -> None:
    """Writes the values' gradient, and this program's part of the queries', the keys' and the gates'."""
    programs: tl.constexpr = sizes.value_heads * sizes.dim // sizes.block
    segment = first_segment + tl.program_id(0)
    at = tensors.table + segment * 6
    start, length, first_chunk, first_child = (
        tl.load(at).to(tl.int64),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 4),
    )
    _, key_channels, value_channels = own_channels(sizes)
    order = tl.arange(0, CHUNK)
    d_state = zeros(sizes.dim, sizes.block)
    for child in range(first_child, first_child + tl.load(at + 5)):
        d_state += tl.load(_state_at(tensors.carries, child, sizes))
    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        rows, present = start + chunk * CHUNK + order, chunk * CHUNK + order < length
        k, v, strengths, logs = _chunk(tensors, rows, present, sizes)
        q = tl.load(tensors.mixed + rows[:, None] * sizes.channels + key_channels, present[:, None], 0.0)
        d_out = tl.load(
            gradient + rows[:, None] * (sizes.value_heads * sizes.dim) + value_channels, present[:, None], 0.0
        )
        state = tl.load(_state_at(tensors.states, first_chunk + chunk, sizes))

        # The forward pass again.
        last = tl.min(logs)
        decays, kept, left = pair_decays(logs), tl.exp(logs)[:, None], tl.exp(last - logs)[:, None]
        overlaps = tl.where(order[:, None] > order[None, :], decays * tl.dot(k, k.T), 0.0)
        inverse = unit_inverse(strengths * overlaps)
        recalled = kept * tl.dot(k, state)
        updates = tl.dot(inverse, strengths * (v - recalled))
        scores = decays * tl.dot(q, k.T)

        d_written = left * product(k, d_state)
        d_errors = tl.dot(inverse.T, product(scores.T, d_out) + d_written)
        d_v = strengths * d_errors
        value_offsets = rows[:, None] * sizes.channels + 2 * sizes.key_heads * sizes.dim + value_channels
        tl.store(mixed_gradient + value_offsets, d_v, present[:, None])
        d_scores = product(d_out, updates.T)
        d_couplings = tl.where(order[:, None] > order[None, :], -product(d_errors, updates.T), 0.0)

        own = rows * programs + tl.program_id(1)
        d_strengths = tl.sum(d_errors * (v - recalled), 1) + tl.sum(d_couplings * overlaps, 1)
        tl.store(gate_partials + 2 * own, d_strengths, present)
        d_read = kept * d_out.to(tl.float32)
        pairs = d_scores * scores + strengths * d_couplings * overlaps
        through_left = tl.sum(updates * d_written, 1)
        d_logs = tl.sum(pairs, 1) - tl.sum(pairs, 0) - through_left
        d_logs += tl.sum(d_read * tl.dot(q, state) - d_v * recalled, 1)
        d_last = tl.sum(through_left) + tl.exp(last) * tl.sum(state.to(tl.float32) * d_state)
        tl.store(gate_partials + 2 * own + 1, tl.cumsum(d_logs, 0, reverse=True) + d_last, present)

        d_products, d_overlaps = d_scores * decays, strengths * d_couplings * decays
        partials = paired_partials + own[:, None] * (2 * sizes.dim) + tl.arange(0, sizes.dim)[None, :]
        tl.store(partials, product(d_read, state.T) + product(d_products, k), present[:, None])
        d_k = product(d_products.T, q) + product(d_overlaps + d_overlaps.T, k)
        d_k += product(left * updates, d_state.T) - product(kept * d_v, state.T)
        tl.store(partials + sizes.dim, d_k, present[:, None])
        d_state = d_state * tl.exp(last) + product(q.T, d_read) - product(k.T, kept * d_v)
    tl.store(_state_at(tensors.carries, segment, sizes), d_state, tl.load(at + 3) >= 0)


def _recurrence_backward(
    gradient: Tensor,
    mixed: Tensor,
    gates: tuple[Tensor, Tensor],
    sizes: Sizes,
    layout: PackedLayout,
    target: Target,
) -> tuple[Tensor, Tensor]:
    """The gradient of `mixed`, and FP32 [tokens, value heads, 2] for the strengths and the log-decays."""
    table, chunks = layout.derived(_segments)
    state_size = sizes.value_heads * sizes.dim * sizes.dim
    carries = mixed.new_empty(len(table), state_size, dtype=torch.float32)
    tensors = _Tensors(mixed, *gates, table, mixed.new_empty(chunks, state_size), carries)
    prefixes = len(layout.prefixes)
    stages = [stage for stage in (range(prefixes), range(prefixes, len(table))) if stage]
    launch = target.options() | {"num_warps": 8, "num_stages": 1, "maxnreg": 255}
    for stage in stages:
        _states_kernel[(len(stage), sizes.programs)](tensors, stage.start, sizes, **launch)
    mixed_gradient = torch.empty_like(mixed)
    paired = mixed.new_empty(len(mixed), sizes.key_heads, sizes.programs // sizes.key_heads, 2, sizes.dim)
    by_program = mixed.new_empty(
        len(mixed), sizes.value_heads, sizes.dim // sizes.block, 2, dtype=torch.float32
    )
    for stage in reversed(stages):
        _gradients_kernel[(len(stage), sizes.programs)](
            tensors, gradient, mixed_gradient, paired, by_program, stage.start, sizes, **launch
        )
    queries_and_keys = mixed_gradient[:, : 2 * sizes.key_heads * sizes.dim].unflatten(
        1, (2, sizes.key_heads, sizes.dim)
    )
    queries_and_keys.copy_(paired.sum(2).transpose(1, 2))
    return mixed_gradient, by_program.sum(2)


def delta_rule_backward(
    gradient: Tensor, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout, target: Target = HOPPER
) -> DeltaInputs:
    sources = layout.derived(family_plan).sources
    # The gates are few, so autograd can take them.
    with torch.enable_grad():
        parts = (inputs.gates, inputs.log_rate, inputs.decay_bias.bfloat16())
        leaves = [part.detach().float().requires_grad_() for part in parts]
        strengths, log_decays = gate_values(*leaves)
    gates = (strengths.detach().contiguous(), log_decays.detach().contiguous())
    mixed = mix(inputs, sources, heads, None, target)
    mixed_gradient, by_gate = _recurrence_backward(
        gradient.contiguous(), mixed, gates, Sizes.of(heads), layout, target
    )
    qkv, kernel = mix_backward(mixed_gradient, inputs, sources, heads, layout, target)
    logits, log_rate, decay_bias = torch.autograd.grad((strengths, log_decays), leaves, by_gate.unbind(2))
    return DeltaInputs(qkv, logits.to(inputs.gates.dtype), kernel, log_rate, decay_bias)
