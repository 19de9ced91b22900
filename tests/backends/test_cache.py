"""Each layer's cache has a shape of its own, and kernels find all of them through one table."""

import torch

from fp4rl.backends import PAGE_TOKENS, AddressTable, Heads, KVCache, PagedCache

HEADS = Heads(query=4, kv=2, dim=64, softmax_scale=0.125)


def paged_cache(kinds, device):
    table = AddressTable(len(kinds), device)
    layers = [KVCache(heads, form, table, index) for index, (heads, form) in enumerate(kinds)]
    return PagedCache(layers, table)


def second_cache_of_nan(heads, cache_format, device):
    """Eight pages, in a layer that a kernel finds only by its row of the table."""
    cache = paged_cache([(heads, cache_format)] * 2, device)
    cache.grow(8)
    for layer in cache.layers:
        for memory in layer.tensors:
            memory.view(torch.uint8).fill_(0xFF)
    return cache.layers[1]


def test_growing_keeps_the_contents_and_the_table_follows_in_place(device):
    cache = paged_cache([(HEADS, "bf16"), (HEADS._replace(kv=1, dim=32), "fp8"), (HEADS, "nvfp4")], device)
    table = cache.table.addresses
    assert [layer.page_bytes for layer in cache.layers] == [
        4 * PAGE_TOKENS * 64 * 2,
        2 * PAGE_TOKENS * (32 + 4),
        4 * ((PAGE_TOKENS + 4) * 32 + PAGE_TOKENS * 8),
    ]
    for _ in range(2):
        assert cache.held_bytes == 0
        cache.grow(2)
        for layer in cache.layers:
            for memory in layer.tensors:
                memory.view(torch.uint8).fill_(7)
        cache.grow(5)
        assert cache.held_bytes == cache.bytes_for(5 * PAGE_TOKENS)
        for layer, addresses in zip(cache.layers, table.tolist(), strict=True):
            assert addresses == [layer.entries.data_ptr(), layer.scales.data_ptr()]
            assert all((memory[:2].view(torch.uint8) == 7).all() for memory in layer.tensors)
        cache.release()
