"""Gated DeltaNet, by chunks.

For each token, with a strength β and a log-decay g:  S ← exp(g)·S;  u = β·(v − Sᵀk);  S ← S + k·uᵀ;  o = Sᵀq.
Within a chunk, each u depends linearly on the earlier ones, so one triangular system gives them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends.layout import PackedLayout, Segment
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.reference.producers import narrowed
from fp4rl.backends.states import (
    CHUNK,
    HEADER_WORDS,
    NO_SOURCE,
    RECENT,
    StateCache,
    StatePlan,
    StateRuns,
    packed_sources,
)

UNIT_EPS = 1e-6
_BACKWARD_CHUNK = 64


class _Tokens(NamedTuple):
    """A last row of zeros leaves a state as it is, and pads chunks."""

    mixed: Tensor
    strengths: Tensor
    log_decays: Tensor

    @classmethod
    def of(cls, mixed: Tensor, strengths: Tensor, log_decays: Tensor) -> "_Tokens":
        return cls(*(F.pad(part, (0, 0, 0, 1)) for part in (mixed, strengths, log_decays)))


def gate_values(gates: Tensor, log_rate: Tensor, decay_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The strengths and the log-decays."""
    strength_logits, decay_logits = gates.chunk(2, -1)
    return strength_logits.sigmoid(), -log_rate.exp() * F.softplus(decay_logits + decay_bias)


def _mix(taps: Tensor, kernel: Tensor, heads: DeltaHeads) -> Tensor:
    """The convolution, SiLU, and unit queries and keys. `taps` is [rows, heads.taps, channels], oldest first."""
    activated = F.silu((taps * kernel.view(-1, heads.taps).T).sum(1))
    paired, values = activated.split([heads.channels - heads.outputs, heads.outputs], 1)
    paired = paired.unflatten(1, (-1, heads.key_dim))
    queries, keys = (paired * (paired.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()).chunk(2, 1)
    return torch.cat([queries.flatten(1) * heads.key_dim**-0.5, keys.flatten(1), values], 1)


def _taps(qkv: Tensor, sources: Tensor, heads: DeltaHeads, recent: Tensor | None = None) -> Tensor:
    sources = sources[:, : heads.taps - 1].flip(1).long()
    earlier = qkv[sources.clamp(min=0)].masked_fill((sources == NO_SOURCE)[..., None], 0)
    if recent is not None:
        is_cached = sources < NO_SOURCE
        earlier[is_cached] = recent.flatten(0, 1)[-2 - sources[is_cached], : heads.channels]
    return torch.cat([earlier, qkv[:, None]], 1)


def _chunks(
    state: Tensor, tokens: _Tokens, rows: Tensor, heads: DeltaHeads, size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each chunk's outputs [runs, size, heads.outputs] and the FP32 state after it. Row -1 pads `rows`."""
    causal = torch.ones(size, size, dtype=torch.bool, device=rows.device).tril()
    keys = heads.key_heads * heads.key_dim
    for chunk in rows.split(size, 1):
        q, k, v = tokens.mixed[chunk].split([keys, keys, heads.outputs], 2)
        q, k = (
            x.unflatten(2, (heads.key_heads, -1)).repeat_interleave(heads.value_heads // heads.key_heads, 2)
            for x in (q, k)
        )
        q, k, v = (x.transpose(1, 2) for x in (q, k, v.unflatten(2, (heads.value_heads, -1))))
        strengths = tokens.strengths[chunk].mT[..., None]
        logs = tokens.log_decays[chunk].mT.cumsum(2)[..., None]
        decays = (logs - logs.mT).masked_fill(~causal, -torch.inf).exp()
        state = state.to(q.dtype)
        errors = strengths * (v - logs.exp() * (k @ state))
        couplings = (strengths * decays * (k @ k.mT)).tril(-1)
        updates = torch.linalg.solve_triangular(couplings, errors, upper=False, unitriangular=True)
        out = logs.exp() * (q @ state) + (decays * (q @ k.mT)) @ updates
        last = logs[:, :, -1:]
        state = (last.exp() * state + k.mT @ ((last - logs).exp() * updates)).float()
        yield out.transpose(1, 2).flatten(2), state


def _run_stage(
    inputs: DeltaInputs, mixed: Tensor, cache: StateCache, stage: StateRuns, out: Tensor, dtype: torch.dtype
) -> None:
    heads = cache.heads
    table = stage.table[stage.table[:, 1] > 0].long()
    if not len(table):
        return
    start, length, position, pages, settled = table.T
    reached = cache.states[pages, 0].masked_fill(position == 0, 0)
    shape = (len(table), heads.value_heads, heads.key_dim, heads.value_dim)
    state = (
        cache.states[pages, HEADER_WORDS:]
        .view(torch.float32)
        .masked_fill(reached[:, None] == 0, 0)
        .view(shape)
    )

    # The tokens since the state's position are read from the page, and stand after the new rows.
    span = int((position + length - reached).max())
    positions = reached[:, None] + torch.arange(span + -span % CHUNK, device=out.device)
    offsets = positions - position[:, None]
    is_new = (offsets >= 0) & (offsets < length[:, None])
    is_cached = offsets < 0
    rows = torch.where(is_new, start[:, None] + offsets, -1)
    cached = cache.recent[pages[:, None].expand_as(rows)[is_cached], positions[is_cached] % RECENT]
    rows[is_cached] = len(mixed) + torch.arange(len(cached), device=out.device)
    queries = heads.key_heads * heads.key_dim
    kept = torch.cat([inputs.qkv, mixed[:, queries:], inputs.gates], 1)
    both = torch.cat([kept, cached[:, : kept.shape[1]]])[:, heads.channels :].to(dtype)
    keys_and_values, gates = both.split([heads.channels - queries, 2 * heads.value_heads], 1)
    all_mixed = torch.cat([F.pad(mixed[:, :queries].to(dtype), (0, 0, 0, len(cached))), keys_and_values], 1)
    parameters = (inputs.log_rate.to(dtype), inputs.decay_bias.bfloat16().to(dtype))
    tokens = _Tokens.of(all_mixed, *gate_values(gates, *parameters))

    results = []
    boundary = settled // CHUNK * CHUNK
    for index, (result, later) in enumerate(_chunks(state, tokens, rows, heads, CHUNK)):
        results.append(narrowed(result, out.dtype))
        arrives = reached + (index + 1) * CHUNK == boundary
        cache.states[pages[arrives], HEADER_WORDS:] = later[arrives].flatten(1).view(torch.int32)
    out[rows[is_new]] = torch.cat(results, 1)[is_new]

    writes = settled > 0
    cache.states[pages[writes], 0] = boundary[writes].int()
    stays = is_new & writes[:, None] & (offsets >= length[:, None] - RECENT)
    places = (pages[:, None].expand_as(rows)[stays], positions[stays] % RECENT, slice(kept.shape[1]))
    cache.recent[places] = kept[rows[stays]]


def delta_rule_cached(inputs: DeltaInputs, cache: StateCache, plan: StatePlan, dtype: torch.dtype) -> Tensor:
    heads = cache.heads
    taps = _taps(inputs.qkv, plan.sources, heads, cache.recent)
    mixed = narrowed(_mix(taps.to(dtype), inputs.kernel.bfloat16().to(dtype), heads), torch.bfloat16)
    out = mixed.new_zeros(len(mixed), heads.outputs)
    for stage in plan.stages:
        _run_stage(inputs, mixed, cache, stage, out, dtype)
    return out


def _run_segments(
    segments: list[Segment], state: Tensor, tokens: _Tokens, heads: DeltaHeads, out: Tensor
) -> Tensor:
    """Writes to `out`, and returns the states at the segments' ends."""
    start, length = torch.tensor(segments, device=out.device).T[:2, :, None]
    longest = int(length.max())
    offsets = torch.arange(longest + -longest % _BACKWARD_CHUNK, device=out.device)
    is_real = offsets < length
    rows = torch.where(is_real, start + offsets, -1)
    results, states = zip(*_chunks(state, tokens, rows, heads, _BACKWARD_CHUNK), strict=True)
    out[rows[is_real]] = torch.cat(results, 1)[is_real]
    return states[-1]


def delta_rule_backward(
    gradient: Tensor, inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout
) -> DeltaInputs:
    rounded = inputs._replace(kernel=inputs.kernel.bfloat16(), decay_bias=inputs.decay_bias.bfloat16())
    with torch.enable_grad():
        leaves = DeltaInputs(*(part.detach().float().requires_grad_() for part in rounded))
        sources = packed_sources(layout).to(gradient.device)
        mixed = _mix(_taps(leaves.qkv, sources, heads), leaves.kernel, heads)
        tokens = _Tokens.of(mixed, *gate_values(leaves.gates, leaves.log_rate, leaves.decay_bias))
        out = mixed.new_zeros(gradient.shape)
        # The last state stays empty, for continuations without a prefix.
        states = mixed.new_zeros(len(layout.prefixes) + 1, heads.value_heads, heads.key_dim, heads.value_dim)
        if layout.prefixes:
            states = torch.cat([_run_segments(layout.prefixes, states[:-1], tokens, heads, out), states[-1:]])
        if layout.continuations:
            _run_segments(layout.continuations, states[layout.parents()], tokens, heads, out)
        gradients = torch.autograd.grad(out, leaves, gradient.float())
    return DeltaInputs(*(own.to(part.dtype) for own, part in zip(gradients, inputs, strict=True)))
