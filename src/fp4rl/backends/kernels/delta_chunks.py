"""The states of Gated DeltaNet over packed families, for its backward pass.

Chunks count from each segment's start, and a continuation goes on from its prefix's last token. That gives other bits
than the forward pass has, which a gradient can bear.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.attention import read_tile
from fp4rl.backends.kernels.delta_rule import Sizes, pair_decays, unit_inverse
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import cdiv
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.layout import PackedLayout, to_device

# From timings on an H200. Longer chunks spill registers in the gradients' kernel.
CHUNK = tl.constexpr(16)
# Unless it is told that it may take them all, ptxas gives up on registers here and spills nearly everything.
LAUNCH = {"num_warps": 4, "num_stages": 1, "maxnreg": 255}


class Segments(NamedTuple):
    table: Tensor
    """int32 [prefixes then continuations, 6]: first row, rows, first chunk, parent or -1, first child, children."""
    chunks: int
    stages: list[range]
    """The table's prefixes and its continuations, where it has any."""


def segments(layout: PackedLayout) -> Segments:
    prefixes = len(layout.prefixes)
    parents = [-1] * prefixes + layout.parents()
    table = []
    chunks = 0
    for index, segment in enumerate(layout.prefixes + layout.continuations):
        children = parents.count(index) if index < prefixes else 0
        first_child = parents.index(index) if children else 0
        table.append((segment.start, segment.length, chunks, parents[index], first_child, children))
        chunks += cdiv(segment.length, CHUNK.value)
    stages = [stage for stage in (range(prefixes), range(prefixes, len(table))) if stage]
    return Segments(to_device(torch.tensor(table, dtype=torch.int32), layout.device), chunks, stages)


class Tensors(NamedTuple):
    mixed: Tensor
    strengths: Tensor
    log_decays: Tensor
    table: Tensor
    states: Tensor
    """BF16, at the start of each chunk."""
    carries: Tensor
    """FP32, for each segment: a prefix's last state, or the gradient of a continuation's first."""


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
def advanced(state: tl.tensor, k: tl.tensor, updates: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """The state after a chunk."""
    # No log-decay is above 0, so the last sum is the least.
    last = tl.min(logs)
    written = (tl.exp(last - logs)[:, None] * updates).to(tl.bfloat16)
    return tl.dot(k.T, written, state * tl.exp(last))


@triton.jit
def read_chunk(
    tensors: Tensors, rows: tl.tensor, present: tl.tensor, sizes: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its queries, keys, values, strengths and summed log-decays."""
    keys: tl.constexpr = sizes.key_heads * sizes.dim
    head, key_channels, value_channels = own_channels(sizes)
    at = (tensors.mixed + rows * sizes.channels)[:, None]
    q = tl.load(at + key_channels, present[:, None], 0.0)
    k = tl.load(at + keys + key_channels, present[:, None], 0.0)
    v = tl.load(at + 2 * keys + value_channels, present[:, None], 0.0).to(tl.float32)
    strengths = tl.load(tensors.strengths + rows * sizes.value_heads + head, present, 0.0)[:, None]
    log_decays = tl.load(tensors.log_decays + rows * sizes.value_heads + head, present, 0.0)
    return q, k, v, strengths, tl.cumsum(log_decays, 0)


@triton.jit
def state_at(states: tl.tensor, index: tl.tensor, sizes: tl.constexpr) -> tl.tensor:
    size: tl.constexpr = sizes.value_heads * sizes.dim * sizes.dim
    return states + tl.cast(index, tl.int64) * size + state_offsets(sizes)


@Launcher
@triton.jit(do_not_specialize=["first_segment"])
def _chunks_kernel(tensors: Tensors, first_segment: tl.tensor, sizes: tl.constexpr) -> None:
    segment = first_segment + tl.program_id(0)
    start, length, first_chunk, parent, _, children = read_tile(tensors.table, segment)
    state = tl.load(state_at(tensors.carries, parent, sizes), parent >= 0, 0.0)
    for index in range(tl.cdiv(length, CHUNK)):
        tl.store(state_at(tensors.states, first_chunk + index, sizes), state)
        offsets = index * CHUNK + tl.arange(0, CHUNK)
        rows, present = start.to(tl.int64) + offsets, offsets < length
        k, v, strengths, logs = read_chunk(tensors, rows, present, sizes)[1:]
        decays, kept = pair_decays(logs), tl.exp(logs)[:, None]
        inverse = unit_inverse(strengths * decays * tl.dot(k, k.T))
        updates = tl.dot(inverse, strengths * (v - kept * product(k, state)))
        state = advanced(state, k, updates, logs)
    tl.store(state_at(tensors.carries, segment, sizes), state, children > 0)


def chunk_states(
    mixed: Tensor, gates: tuple[Tensor, Tensor], sizes: Sizes, layout: PackedLayout, target: Target
) -> Tensors:
    """`gates` are the strengths and the log-decays."""
    table, chunks, stages = layout.derived(segments)
    state_size = sizes.value_heads * sizes.dim * sizes.dim
    states = mixed.new_empty(chunks, state_size)
    carries = mixed.new_empty(len(table), state_size, dtype=torch.float32)
    strengths, log_decays = (part.detach().contiguous() for part in gates)
    tensors = Tensors(mixed, strengths, log_decays, table, states, carries)
    for stage in stages:
        _chunks_kernel[(len(stage), sizes.programs)](
            tensors, stage.start, sizes, **LAUNCH, **target.options()
        )
    return tensors
