"""Short checks that a backend keeps its promises on this machine."""

import torch

from fp4rl.backends.cache import PAGE_TOKENS, CacheWrite, DecodeBatch, PagedCache
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.protocol import Backend
from fp4rl.backends.records import Heads, Rotation


def decoding_differences(
    backend: Backend, heads: Heads, fp8_cache: bool, device: torch.device, tokens: int = 600
) -> int:
    """How many outputs differ when every position of a random sequence is decoded from the cache."""
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(tokens, heads.total * heads.dim, generator=generator).to(device, torch.bfloat16)
    angles = torch.randn(tokens, heads.dim // 2, generator=generator).to(device)
    layout = PackedLayout([(0, [tokens])], device)
    rotation = Rotation(layout.positions, angles.cos(), angles.sin(), None, None, 1e-6, fp8_cache)
    pages = -(-tokens // PAGE_TOKENS)
    cache = PagedCache(1, heads, "fp8" if fp8_cache else "bf16", device)
    cache.allocate(pages)
    rotated = backend.rotate(qkv, heads, rotation, CacheWrite(cache, 0, layout.positions))
    page_table = torch.arange(pages, dtype=torch.int32, device=device).repeat(tokens, 1)
    batch = DecodeBatch(page_table, torch.zeros_like(layout.positions), layout.positions)
    decoded = backend.attend_cached(rotated, cache, 0, batch)
    return int((decoded != backend.attend(rotated, heads, layout)[0]).sum())
