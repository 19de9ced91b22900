"""Per-head norms, rotary positions, the cache's rounding and the cache write, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import cache
from fp4rl.backends.cache import CacheWrite
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.nvfp4_cache import cache_heads, write_arguments
from fp4rl.backends.kernels.primitives import (
    STABLE,
    await_inputs,
    cache_pointer,
    cdiv,
    e4m3_byte,
    head_scale,
    magnitude_bits,
    offset_gains,
    pair_sum,
    release_next,
    round_e4m3,
)
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import Heads, RotaryInputs

PAGE_TOKENS = tl.constexpr(cache.PAGE_TOKENS)
_HEADS_PER_PROGRAM = 16
_TOKENS_PER_PROGRAM = 32
_FEW_TOKENS = 32
"""Up to here attention gains by finding its pages while the product before this kernel still runs."""


class _Tables(NamedTuple):
    positions: Tensor
    cos: Tensor
    sin: Tensor
    query_gain: Tensor | None
    key_gain: Tensor | None


@triton.jit
def _gains(tables: _Tables, is_query: tl.tensor, channels: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    gains = tl.where(is_query, tl.load(tables.query_gain + channels), tl.load(tables.key_gain + channels))
    return offset_gains(gains.to(tl.bfloat16).to(tl.float32), offset)


@Launcher
@triton.jit(do_not_specialize=["layer"], do_not_specialize_on_alignment=["slots"])
def _rotate_kernel(
    qkv: tl.tensor,
    tables: _Tables,
    eps: tl.tensor,
    gain_offset: tl.constexpr,
    out: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    slots: tl.tensor,
    round_to_fp8: tl.constexpr,
    fp8_cache: tl.constexpr,
    heads: tl.constexpr,
    block: tl.constexpr,
    releases_early: tl.constexpr,
    target: tl.constexpr,
) -> None:
    half: tl.constexpr = heads.dim // 2
    total: tl.constexpr = heads.query + 2 * heads.kv
    if releases_early:
        release_next(target)
    await_inputs(target)
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * block + tl.arange(0, block))[:, None]
    channels = tl.arange(0, half)[None, :]
    offsets = (token * total + head) * heads.dim + channels
    is_query, is_value, present = head < heads.query, head >= heads.query + heads.kv, head < total
    raw_low = tl.load(qkv + offsets, present, 0.0).to(tl.float32)
    raw_high = tl.load(qkv + offsets + half, present, 0.0).to(tl.float32)
    # Every read that can comes before the first result, since a decoding pass waits for each in turn.
    angles = tl.load(tables.positions + token) * half + channels
    if addresses is not None:
        slot = tl.load(slots + token)
        entries = cache_pointer(addresses + 2 * layer, tl.uint16 if fp8_cache else tl.bfloat16)
        scales = cache_pointer(addresses + 2 * layer + 1, tl.float32)
    cos, sin = tl.load(tables.cos + angles), tl.load(tables.sin + angles)
    low, high = raw_low, raw_high
    if tables.query_gain is not None:
        factor = tl.rsqrt(pair_sum(low * low + high * high) * (1.0 / heads.dim) + eps)[:, None]
        low = low * factor * _gains(tables, is_query, channels, gain_offset)
        high = high * factor * _gains(tables, is_query, channels + half, gain_offset)
    low, high = (
        tl.where(is_value, raw_low, low * cos - high * sin).to(tl.bfloat16).to(tl.float32),
        tl.where(is_value, raw_high, high * cos + low * sin).to(tl.bfloat16).to(tl.float32),
    )
    stored_low, stored_high = low, high
    if round_to_fp8 or fp8_cache:
        scale, inverse = head_scale(tl.maximum(magnitude_bits(low), magnitude_bits(high)))
        stored_low = round_e4m3(low * inverse, target.is_hopper)
        stored_high = round_e4m3(high * inverse, target.is_hopper)
    if round_to_fp8:
        low = tl.where(is_query, low, stored_low * scale)
        high = tl.where(is_query, high, stored_high * scale)
    tl.store(out + offsets, low, present)
    tl.store(out + offsets + half, high, present)
    if addresses is not None:
        entry = (slot // PAGE_TOKENS * (2 * heads.kv) + head - heads.query) * PAGE_TOKENS + slot % PAGE_TOKENS
        cached = present & ~is_query
        if fp8_cache:
            # Channels c and c + half share 16 bits; cache_reading.py says why.
            pairs = e4m3_byte(stored_low) | (e4m3_byte(stored_high) << 8)
            tl.store(entries + entry * half + channels, pairs, cached)
            tl.store(scales + entry, scale, cached)
        else:
            at = entries + entry * heads.dim
            tl.store(at + channels, low, cached)
            tl.store(at + channels + half, high, cached)


def rotate(
    qkv: Tensor, heads: Heads, rotation: RotaryInputs, write: CacheWrite | None, target: Target = HOPPER
) -> Tensor:
    if rotation.nvfp4 is not None:
        rotated = rotate(qkv, heads, rotation._replace(nvfp4=None), None, target)
        cache_heads(rotated, heads, rotation.nvfp4, write, target)
        return rotated
    out = qkv.new_empty(len(qkv), heads.total, heads.dim)
    inputs = (qkv.contiguous(), _Tables(*rotation[:5]), rotation.eps, rotation.gain_offset)
    cached = write_arguments(write)
    roundings = (rotation.round_to_fp8, write is not None and write.cache.is_fp8)
    grid = (len(qkv), cdiv(heads.total, _HEADS_PER_PROGRAM))
    warps = max(heads.dim // 32, 1)
    launch = STABLE | target.options(overlapped=True) | {"num_warps": warps}
    constants = (heads, _HEADS_PER_PROGRAM, write is not None and len(qkv) <= _FEW_TOKENS, target)
    _rotate_kernel[grid](*inputs, out, *cached, *roundings, *constants, **launch)
    return out


@Launcher
@triton.jit(do_not_specialize=["tokens"])
def _rotate_backward_kernel(
    gradient: tl.tensor,
    qkv: tl.tensor,
    tables: _Tables,
    eps: tl.tensor,
    gain_offset: tl.constexpr,
    out: tl.tensor,
    gain_partials: tl.tensor,
    tokens: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    half: tl.constexpr = heads.dim // 2
    total: tl.constexpr = heads.query + 2 * heads.kv
    span, head = tl.program_id(0) // total, tl.program_id(0) % total
    token = (span.to(tl.int64) * block + tl.arange(0, block))[:, None]
    channels = tl.arange(0, half)[None, :]
    offsets = (token * total + head) * heads.dim + channels
    present = token < tokens
    low = tl.load(gradient + offsets, present, 0.0).to(tl.float32)
    high = tl.load(gradient + offsets + half, present, 0.0).to(tl.float32)
    if head < heads.query + heads.kv:
        angles = tl.load(tables.positions + token, present, 0) * half + channels
        cos, sin = tl.load(tables.cos + angles), tl.load(tables.sin + angles)
        low, high = low * cos + high * sin, high * cos - low * sin
        if tables.query_gain is not None:
            unit_low = tl.load(qkv + offsets, present, 0.0).to(tl.float32)
            unit_high = tl.load(qkv + offsets + half, present, 0.0).to(tl.float32)
            factor = tl.rsqrt(
                tl.sum(unit_low * unit_low + unit_high * unit_high, 1)[:, None] / heads.dim + eps
            )
            unit_low, unit_high = unit_low * factor, unit_high * factor
            partials = gain_partials + (span * (heads.query + heads.kv) + head) * heads.dim + channels
            tl.store(partials, tl.sum(low * unit_low, 0, keep_dims=True))
            tl.store(partials + half, tl.sum(high * unit_high, 0, keep_dims=True))
            low *= _gains(tables, head < heads.query, channels, gain_offset)
            high *= _gains(tables, head < heads.query, channels + half, gain_offset)
            along = tl.sum(low * unit_low + high * unit_high, 1)[:, None] / heads.dim
            low, high = (low - unit_low * along) * factor, (high - unit_high * along) * factor
    tl.store(out + offsets, low, present)
    tl.store(out + offsets + half, high, present)


def rotate_backward(
    gradient: Tensor, qkv: Tensor, heads: Heads, rotation: RotaryInputs, target: Target = HOPPER
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    out = qkv.new_empty(qkv.shape)
    spans = cdiv(len(qkv), _TOKENS_PER_PROGRAM)
    partials = qkv.new_empty(spans, heads.query + heads.kv, heads.dim, dtype=torch.float32)
    inputs = (
        gradient.contiguous(),
        qkv.contiguous(),
        _Tables(*rotation[:5]),
        rotation.eps,
        rotation.gain_offset,
    )
    _rotate_backward_kernel[(spans * heads.total,)](
        *inputs, out, partials, len(qkv), heads, _TOKENS_PER_PROGRAM, **target.options()
    )
    if rotation.query_gain is None:
        return out, None, None
    per_head = partials.sum(0)
    return out, per_head[: heads.query].sum(0), per_head[heads.query :].sum(0)
