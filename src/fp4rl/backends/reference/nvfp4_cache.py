"""The NVFP4 cache's layout, which the kernels share to the byte.

A head's channels are cut into four quarters. Each page and head has

- 16 rows of 16-bit words. Word c holds channel c of each quarter, the first quarter's in the low nibble.
- 4 more rows. A wide position has the E4M3 bytes of its first two quarters in its own row, and the others here.
  It always lies among a page's first four tokens.
- 16 FP32 outer scales, and then planes of 16 words of block scales. A word has a byte for each quarter: the
  scale's FP32 exponent and top two mantissa bits, less SCALE_BYTE_OFFSET.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends.cache import (
    NVFP4_SHIFT,
    PAGE_TOKENS,
    SCALE_BYTE_OFFSET,
    CacheWrite,
    KVCache,
    scale_words,
)
from fp4rl.backends.records import Heads, NVFP4Caching
from fp4rl.formats.elements import E4M3, pack_e2m1, unpack_e2m1
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS, NVFP4Heads, quantize_nvfp4_heads
from fp4rl.formats.scale_rules import BLOCK


def _woven(x: Tensor, parts: int) -> Tensor:
    """The c-th numbers of all parts side by side."""
    return x.unflatten(-1, (parts, -1)).mT.flatten(-2).contiguous()


def _unwoven(x: Tensor, parts: int) -> Tensor:
    return x.unflatten(-1, (-1, parts)).mT.flatten(-2)


def _store(rounded: NVFP4Heads, is_wide: Tensor, write: CacheWrite) -> None:
    entries, scales = write.cache.tensors
    pages, offsets = write.slots // PAGE_TOKENS, write.slots % PAGE_TOKENS
    entries[pages, :, offsets] = pack_e2m1(_woven(rounded.elements, 4)).view(torch.int16)
    halves = rounded.elements[is_wide].to(E4M3).view(torch.uint8).chunk(2, -1)
    for first_row, half in zip((0, PAGE_TOKENS), halves, strict=True):
        entries[pages[is_wide], :, first_row + offsets[is_wide]] = _woven(half, 2).view(torch.int16)
    scales[pages, :, 0, offsets] = rounded.scale * torch.where(is_wide, 1.0, 2.0**NVFP4_SHIFT)[:, None]
    ranks = ((rounded.block_scales.view(torch.int32) >> 21) - SCALE_BYTE_OFFSET).to(torch.uint8)
    ranks = F.pad(ranks, (0, 4 * scale_words(write.cache.heads.dim) - ranks.shape[-1]))
    scales.view(torch.int32)[pages, :, 1:, offsets] = _woven(ranks, 4).view(torch.int32)


def cache_heads(rotated: Tensor, heads: Heads, caching: NVFP4Caching, write: CacheWrite | None) -> None:
    """Centres the keys of `rotated` in place, stores keys and values, and rounds them if `caching` says so."""
    if caching.key_means is not None:
        keys = heads.split(rotated)[1]
        keys.copy_(keys.float() - caching.key_means)
    if write is None and not caching.rounds:
        return
    keys_and_values = rotated[:, heads.query :]
    rounded = quantize_nvfp4_heads(keys_and_values, caching.positions)
    if write is not None:
        _store(rounded, caching.positions < WIDE_POSITIONS, write)
    if caching.rounds:
        keys_and_values.copy_(rounded.dequantize())


def read_heads(cache: KVCache, index: Tensor, positions: Tensor) -> Tensor:
    """FP32 [..., dim]. `index` counts tokens through pages and heads, and `positions` broadcasts against it."""
    entries = cache.entries.flatten(0, 1)
    scales = cache.scales.flatten(0, 1)
    heads, offsets = index // PAGE_TOKENS, index % PAGE_TOKENS
    words = entries[heads, offsets].view(torch.uint8)
    outer = scales[heads, 0, offsets].unsqueeze(-1)
    ranks = _unwoven(scales.view(torch.int32)[heads, 1:, offsets].contiguous().view(torch.uint8), 4)
    scale_bits = (ranks[..., : cache.heads.dim // BLOCK].int() + SCALE_BYTE_OFFSET) << 21
    block_scales = scale_bits.view(torch.float32)
    values = _unwoven(unpack_e2m1(words), 4) * (block_scales * 2.0**-NVFP4_SHIFT).repeat_interleave(BLOCK, -1)
    is_wide = (positions < WIDE_POSITIONS).expand_as(index)
    rest = entries[heads[is_wide], PAGE_TOKENS + offsets[is_wide]].view(torch.uint8)
    values[is_wide] = torch.cat([_unwoven(words[is_wide], 2), _unwoven(rest, 2)], -1).view(E4M3).float()
    return values * outer
