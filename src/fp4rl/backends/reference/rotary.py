"""Per-head norms, rotary positions and the cache's rounding."""

import torch
from torch import Tensor

from fp4rl.backends.cache import PAGE_TOKENS, CacheWrite
from fp4rl.backends.records import Heads, RotaryInputs
from fp4rl.backends.reference.nvfp4_cache import cache_heads
from fp4rl.backends.reference.producers import narrowed, rounded_gain, standardize, standardize_backward
from fp4rl.formats import quantize_fp8_heads


def _turn(x: Tensor, rotation: RotaryInputs, direction: int) -> Tensor:
    cos = rotation.cos[rotation.positions, None]
    sin = rotation.sin[rotation.positions, None] * direction
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _gains(heads: Heads, query_gain: Tensor, key_gain: Tensor, offset: float) -> Tensor:
    gains = torch.cat([query_gain.expand(heads.query, -1), key_gain.expand(heads.kv, -1)])
    return rounded_gain(gains, offset, torch.bfloat16)


def rotate(qkv: Tensor, heads: Heads, rotation: RotaryInputs, write: CacheWrite | None) -> Tensor:
    turned, values = qkv.view(-1, heads.total, heads.dim).split([heads.query + heads.kv, heads.kv], dim=1)
    if rotation.query_gain is not None and rotation.key_gain is not None:
        unit, _ = standardize(turned.double(), rotation.eps)
        turned = unit * _gains(heads, rotation.query_gain, rotation.key_gain, rotation.gain_offset)
    rotated = torch.cat([narrowed(_turn(turned, rotation, 1), torch.bfloat16), values], dim=1)
    if rotation.nvfp4 is not None:
        cache_heads(rotated, heads, rotation.nvfp4, write)
        return rotated
    keys_and_values = rotated[:, heads.query :]
    if write is not None:
        _store(keys_and_values, write)
    if rotation.round_to_fp8:
        keys_and_values.copy_(quantize_fp8_heads(keys_and_values).dequantize())
    return rotated


def _store(keys_and_values: Tensor, write: CacheWrite) -> None:
    cache, slots = write
    where = (slots // PAGE_TOKENS, slice(None), slots % PAGE_TOKENS)
    if cache.is_fp8:
        fp8 = quantize_fp8_heads(keys_and_values)
        cache.entries.view(torch.uint8)[where] = fp8.codes.view(torch.uint8)
        cache.scales[where] = fp8.scale
    else:
        cache.entries[where] = keys_and_values


def rotate_backward(
    gradient: Tensor, qkv: Tensor, heads: Heads, rotation: RotaryInputs
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    turned_heads = heads.query + heads.kv
    turned = _turn(gradient[:, :turned_heads].float(), rotation, -1)
    query_gain = key_gain = None
    if rotation.query_gain is not None and rotation.key_gain is not None:
        unit, factor = standardize(qkv.view_as(gradient)[:, :turned_heads].float(), rotation.eps)
        per_head = (turned * unit).sum(0)
        query_gain, key_gain = per_head[: heads.query].sum(0), per_head[heads.query :].sum(0)
        gains = _gains(heads, rotation.query_gain, rotation.key_gain, rotation.gain_offset)
        turned = standardize_backward(turned * gains, unit, factor)
    return torch.cat([turned.bfloat16(), gradient[:, turned_heads:]], dim=1).flatten(1), query_gain, key_gain
