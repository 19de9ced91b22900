"""Routing, sorting and combining for experts. Nothing here makes the host wait."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, await_inputs, cdiv, pair_total, power_of_two
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import Dispatch

_SORT_SPAN = 4096
_COMBINE_SPAN = 1024


@functools.cache
def _overlapped(target: Target) -> dict[str, Any]:
    return STABLE | target.options(overlapped=True) | {"target": target}


@Launcher
@triton.jit
def _route_kernel(
    logits: tl.tensor,
    forced: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    top_k: tl.constexpr,
    padded_top_k: tl.constexpr,
    renormalize: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    token = tl.program_id(0).to(tl.int64)
    indices, ranks = tl.arange(0, padded_experts), tl.arange(0, padded_top_k)
    scores = tl.load(logits + token * experts + indices, indices < experts, float("-inf"))
    if forced is None:
        chosen, left = tl.zeros([padded_top_k], tl.int32), scores
        for rank in tl.static_range(top_k):
            # With NaN logits nothing matches, and the last expert keeps the index in range.
            best = tl.min(tl.where(left == tl.max(left), indices, experts - 1))
            chosen = tl.where(ranks == rank, best, chosen)
            left = tl.where(indices == best, float("-inf"), left)
    else:
        chosen = tl.load(forced + token * top_k + ranks, ranks < top_k, 0).to(tl.int32)
    picked = tl.load(logits + token * experts + chosen, ranks < top_k, float("-inf"))
    pool = picked if renormalize else scores
    top = tl.max(pool)
    tl.store(
        gates + token * top_k + ranks, tl.exp(picked - top) / pair_total(tl.exp(pool - top)), ranks < top_k
    )
    tl.store(choices + token * top_k + ranks, chosen, ranks < top_k)


def route(
    logits: Tensor, top_k: int, renormalize: bool, forced: Tensor | None, target: Target = HOPPER
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    choices, gates = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    tensors = (logits.contiguous(), None if forced is None else forced.contiguous(), choices, gates)
    sizes = (experts, power_of_two(experts), top_k, power_of_two(top_k))
    _route_kernel[(tokens,)](*tensors, *sizes, renormalize, num_warps=1, **_overlapped(target))
    return choices, gates


@Launcher
@triton.jit
def _dispatch_kernel(
    choices: tl.tensor,
    out: Dispatch,
    total: tl.tensor,
    top_k: tl.constexpr,
    span: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """One program an expert: count the choices that sort before it, then place its own in order."""
    await_inputs(target)
    expert = tl.program_id(0)
    before = tl.zeros([span], tl.int32)
    for first in range(0, total, span):
        at = first + tl.arange(0, span)
        before += (tl.load(choices + at, at < total, expert) < expert).to(tl.int32)
    start = tl.sum(before)
    cursor = start
    for first in range(0, total, span):
        at = first + tl.arange(0, span)
        mine = tl.load(choices + at, at < total, -1) == expert
        places = cursor + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(out.places + at, places, mine)
        tl.store(out.sources + places, at // top_k, mine)
        cursor += tl.sum(mine.to(tl.int32))
    tl.store(out.counts + expert, cursor - start)


def dispatch(choices: Tensor, experts: int, target: Target = HOPPER) -> Dispatch:
    total = choices.numel()
    out = Dispatch(choices.new_empty(experts), choices.new_empty(total), torch.empty_like(choices))
    span, warps = (512, 4) if total <= 2048 else (_SORT_SPAN, 16)
    _dispatch_kernel[(experts,)](
        choices, out, total, choices.shape[1], span, num_warps=warps, **_overlapped(target)
    )
    return out


@Launcher
@triton.jit
def _combine_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    span: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
    total = tl.zeros([span], tl.float32)
    for choice in tl.static_range(top_k):
        place = tl.load(places + token * top_k + choice).to(tl.int64)
        row = tl.load(rows + place * width + columns, columns < width).to(tl.float32)
        total += row if gates is None else row * tl.load(gates + token * top_k + choice)
    tl.store(out + token * width + columns, total, columns < width)


def combine(rows: Tensor, places: Tensor, gates: Tensor | None, target: Target = HOPPER) -> Tensor:
    (tokens, top_k), width = places.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    grid = (tokens, cdiv(width, _COMBINE_SPAN))
    _combine_kernel[grid](
        rows.contiguous(), places, gates, out, width, top_k, _COMBINE_SPAN, **_overlapped(target)
    )
    return out


@Launcher
@triton.jit
def _combine_backward_kernel(
    gradient: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    gates: tl.tensor,
    rows_gradient: tl.tensor,
    gates_gradient: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    choice, columns = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    offsets = tl.load(places + choice).to(tl.int64) * width + columns
    incoming = tl.load(gradient + choice // top_k * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(rows_gradient + offsets, incoming * tl.load(gates + choice), columns < width)
    row = tl.load(rows + offsets, columns < width, 0.0).to(tl.float32)
    tl.store(gates_gradient + choice, tl.sum(incoming * row))


def combine_backward(gradient: Tensor, rows: Tensor, places: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    width = rows.shape[1]
    results = rows.new_empty(rows.shape), torch.empty_like(gates)
    tensors = (gradient.contiguous(), rows.contiguous(), places, gates, *results)
    _combine_backward_kernel[(places.numel(),)](*tensors, width, places.shape[1], power_of_two(width))
    return results
