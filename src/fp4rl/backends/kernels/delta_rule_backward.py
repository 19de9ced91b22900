"""Gradients of Gated DeltaNet over packed families. Sums have a fixed order, so they repeat bit for bit.

delta_chunks.py makes the state at the start of each chunk again. Then the chunks are walked backwards, carrying the
state's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.attention import read_tile
from fp4rl.backends.kernels.convolution import mix, mix_backward
from fp4rl.backends.kernels.delta_chunks import (
    CHUNK,
    LAUNCH,
    Tensors,
    chunk_states,
    own_channels,
    product,
    read_chunk,
    segments,
    state_at,
)
from fp4rl.backends.kernels.delta_rule import Sizes, pair_decays, unit_inverse
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.reference.delta_rule import gate_values
from fp4rl.backends.states import family_plan


@Launcher
@triton.jit(do_not_specialize=["first_segment"])
def _gradients_kernel(
    tensors: Tensors,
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
    start, length, first_chunk, parent, first_child, children = read_tile(tensors.table, segment)
    start, value_channels = start.to(tl.int64), own_channels(sizes)[2]
    order = tl.arange(0, CHUNK)
    d_state = zeros(sizes.dim, sizes.block)
    for child in range(first_child, first_child + children):
        d_state += tl.load(state_at(tensors.carries, child, sizes))
    chunks = tl.cdiv(length, CHUNK)
    for done in range(chunks):
        chunk = chunks - 1 - done
        rows, present = start + chunk * CHUNK + order, chunk * CHUNK + order < length
        q, k, v, strengths, logs = read_chunk(tensors, rows, present, sizes)
        d_out = tl.load(
            gradient + rows[:, None] * (sizes.value_heads * sizes.dim) + value_channels, present[:, None], 0.0
        )
        state = tl.load(state_at(tensors.states, first_chunk + chunk, sizes))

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
    tl.store(state_at(tensors.carries, segment, sizes), d_state, parent >= 0)


def _recurrence_backward(
    gradient: Tensor,
    mixed: Tensor,
    gates: tuple[Tensor, Tensor],
    sizes: Sizes,
    layout: PackedLayout,
    target: Target,
) -> tuple[Tensor, Tensor]:
    """The gradient of `mixed`, and FP32 [tokens, value heads, 2] for the strengths and the log-decays."""
    tensors = chunk_states(mixed, gates, sizes, layout, target)
    mixed_gradient = torch.empty_like(mixed)
    paired = mixed.new_empty(len(mixed), sizes.key_heads, sizes.programs // sizes.key_heads, 2, sizes.dim)
    by_program = mixed.new_empty(
        len(mixed), sizes.value_heads, sizes.dim // sizes.block, 2, dtype=torch.float32
    )
    for stage in reversed(layout.derived(segments).stages):
        _gradients_kernel[(len(stage), sizes.programs)](
            tensors,
            gradient,
            mixed_gradient,
            paired,
            by_program,
            stage.start,
            sizes,
            **LAUNCH,
            **target.options(),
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
    mixed = mix(inputs, sources, heads, None, target)
    mixed_gradient, by_gate = _recurrence_backward(
        gradient.contiguous(), mixed, (strengths, log_decays), Sizes.of(heads), layout, target
    )
    qkv, kernel = mix_backward(mixed_gradient, inputs, sources, heads, layout, target)
    logits, log_rate, decay_bias = torch.autograd.grad((strengths, log_decays), leaves, by_gate.unbind(2))
    return DeltaInputs(qkv, logits.to(inputs.gates.dtype), kernel, log_rate, decay_bias)
