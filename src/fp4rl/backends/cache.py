"""The paged store of keys and values."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.records import Heads
from fp4rl.formats.elements import E4M3
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

PAGE_TOKENS = 16
_MOST_MULTIPROCESSORS = 1024
NVFP4_ROWS = PAGE_TOKENS + WIDE_POSITIONS
NVFP4_SHIFT = 8
"""Four-bit entries are read 2^8 too small, and their outer scales are stored as much too large."""
SCALE_BYTE_OFFSET = (0x6000 >> 5) - 4 * (126 - NVFP4_SHIFT)
"""A block scale's FP32 exponent and top two mantissa bits, less this, are bits 12..5 of the decoder's BF16 factor."""


def scale_words(dim: int) -> int:
    return -(-dim // 64)


class PagedCache:
    """Memory is held only between allocate() and release(), so that training can use it in between.

    Kernels find it through `addresses`, which lets a captured CUDA graph outlive an allocation.
    """

    def __init__(self, layers: int, heads: Heads, cache_format: CacheFormat, device: torch.device) -> None:
        self.heads, self.format = heads, cache_format
        self.is_fp8, self.is_nvfp4 = cache_format == "fp8", cache_format == "nvfp4"
        self.dtype = E4M3 if self.is_fp8 else torch.int16 if self.is_nvfp4 else torch.bfloat16
        self._entry_shape = (PAGE_TOKENS, heads.dim)
        self._scale_shape: tuple[int, ...] = (PAGE_TOKENS if self.is_fp8 else 0,)
        if self.is_nvfp4:
            self._entry_shape = (NVFP4_ROWS, heads.dim // 4)
            self._scale_shape = (1 + scale_words(heads.dim), PAGE_TOKENS)
        self.addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device)
        self.arrivals = torch.zeros(_MOST_MULTIPROCESSORS, dtype=torch.int32, device=device)
        """For a kernel's programs that share a sequence, to find the last of them. Zero between launches."""
        self.entries: list[Tensor] = []
        """For each layer, [pages, key heads then value heads, PAGE_TOKENS, dim]."""
        self.scales: list[Tensor] = []
        """For each layer of an FP8 cache, FP32 [pages, key heads then value heads, PAGE_TOKENS].

        reference/nvfp4_cache.py describes both tensors of an NVFP4 cache.
        """

    @property
    def page_bytes(self) -> int:
        head_bytes = math.prod(self._entry_shape) * self.dtype.itemsize + math.prod(self._scale_shape) * 4
        return len(self.addresses) * 2 * self.heads.kv * head_bytes

    def allocate(self, pages: int) -> None:
        self.release()
        self.grow(pages)

    def grow(self, pages: int) -> None:
        """Keeps what is stored. It moves a layer at a time, so the old cache and the new need not fit together."""
        shape = (pages, 2 * self.heads.kv)
        kinds = (
            (self.entries, (*shape, *self._entry_shape), self.dtype),
            (self.scales, (*shape, *self._scale_shape), torch.float32),
        )
        for layer, (tensors, size, dtype) in itertools.product(range(len(self.addresses)), kinds):
            larger = self.addresses.new_empty(size, dtype=dtype)
            if layer < len(tensors):
                larger[: len(tensors[layer])] = tensors[layer]
            tensors[layer : layer + 1] = [larger]
        pairs = zip(self.entries, self.scales, strict=True)
        self.addresses.copy_(torch.tensor([[tensor.data_ptr() for tensor in pair] for pair in pairs]))

    def release(self) -> None:
        self.entries, self.scales = [], []


class CacheWrite(NamedTuple):
    cache: PagedCache
    layer: int
    slots: Tensor
    """[tokens]: page * PAGE_TOKENS + offset."""


class DecodeBatch(NamedTuple):
    """One new token for each sequence. A sequence's own tokens start on a fresh page after its prefix's."""

    page_table: Tensor
    """int32 [sequences, pages]."""
    prefix_lengths: Tensor
    positions: Tensor
    """The new token's position, which is also the last one it attends to."""
