"""What the layers keep of earlier tokens, in pages that they all number alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp4rl.backends.records import Heads
from fp4rl.formats.elements import E4M3
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

PAGE_TOKENS = 16
MOST_SHARED_TASKS = 4096
"""How many of attention's tasks can each be shared among several programs."""
NVFP4_ROWS = PAGE_TOKENS + WIDE_POSITIONS
NVFP4_SHIFT = 8
"""Four-bit entries are read 2^8 too small, and their outer scales are stored as much too large."""
SCALE_BYTE_OFFSET = (0x6000 >> 5) - 4 * (126 - NVFP4_SHIFT)
"""A block scale's FP32 exponent and top two mantissa bits, less this, are bits 12..5 of the decoder's BF16 factor."""


def scale_words(dim: int) -> int:
    return -(-dim // 64)


class AddressTable:
    """Kernels find each layer's tensors through it, which lets a captured CUDA graph outlive an allocation."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device)
        self.arrivals = torch.zeros(MOST_SHARED_TASKS, dtype=torch.int32, device=device)
        """For a kernel's programs that share a sequence, to find the last of them. Zero between launches."""


class LayerCache(Protocol):
    """One mixer's part of a PagedCache. Only that calls grow(), because the address table must follow."""

    @property
    def page_bytes(self) -> int: ...

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """Those whose addresses are the layer's row of the table."""

    def grow(self, pages: int) -> None:
        """Keeps what is stored."""

    def release(self) -> None: ...


class KVCache:
    """One attention layer's keys and values. `layer` is its row of the address table."""

    entries: Tensor
    """[pages, key heads then value heads, PAGE_TOKENS, dim]."""
    scales: Tensor
    """Of an FP8 cache, FP32 [pages, key heads then value heads, PAGE_TOKENS].

    reference/nvfp4_cache.py describes both tensors of an NVFP4 cache.
    """

    def __init__(self, heads: Heads, cache_format: CacheFormat, table: AddressTable, layer: int) -> None:
        self.heads = heads
        self.format = cache_format
        self.is_fp8 = cache_format == "fp8"
        self.is_nvfp4 = cache_format == "nvfp4"
        self.table = table
        self.layer = layer
        entry_shape = (PAGE_TOKENS, heads.dim)
        scale_shape: tuple[int, ...]
        if self.is_nvfp4:
            dtype = torch.int16
            entry_shape = (NVFP4_ROWS, heads.dim // 4)
            scale_shape = (1 + scale_words(heads.dim), PAGE_TOKENS)
        elif self.is_fp8:
            dtype = E4M3
            scale_shape = (PAGE_TOKENS,)
        else:
            dtype = torch.bfloat16
            scale_shape = (0,)
        self._no_entries = table.addresses.new_empty(0, 2 * heads.kv, *entry_shape, dtype=dtype)
        self._no_scales = table.addresses.new_empty(0, 2 * heads.kv, *scale_shape, dtype=torch.float32)
        self.release()

    @property
    def page_bytes(self) -> int:
        return sum(math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.entries, self.scales

    def grow(self, pages: int) -> None:
        self.entries = _grown(self.entries, pages)
        self.scales = _grown(self.scales, pages)

    def release(self) -> None:
        self.entries = self._no_entries
        self.scales = self._no_scales


def _grown(stored: Tensor, pages: int) -> Tensor:
    larger = stored.new_empty(pages, *stored.shape[1:])
    if len(stored):
        larger[: len(stored)] = stored
    return larger


class PagedCache:
    """Every layer's cache. Memory is held only between grow() and release(), so that training can use it otherwise."""

    def __init__(self, layers: Sequence[LayerCache], table: AddressTable) -> None:
        self.layers = tuple(layers)
        self.table = table

    @property
    def page_bytes(self) -> int:
        return sum(layer.page_bytes for layer in self.layers)

    @property
    def held_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors)

    def grow(self, pages: int) -> None:
        """Keeps what is stored. It moves a layer at a time, so the old cache and the new need not fit together."""
        for layer in self.layers:
            layer.grow(pages)
        addresses = [[tensor.data_ptr() for tensor in layer.tensors] for layer in self.layers]
        self.table.addresses.copy_(torch.tensor(addresses))

    def release(self) -> None:
        for layer in self.layers:
            layer.release()


def single_kv_cache(heads: Heads, cache_format: CacheFormat, pages: int, device: torch.device) -> KVCache:
    """With its memory and an address table of its own, for trying kernels without a model."""
    table = AddressTable(1, device)
    cache = KVCache(heads, cache_format, table, 0)
    PagedCache([cache], table).grow(pages)
    return cache


class CacheWrite(NamedTuple):
    cache: KVCache
    slots: Tensor
    """[tokens]: page * PAGE_TOKENS + offset."""


class RowRuns(NamedTuple):
    """Which rows are each sequence's, where it may have several or none. Positions never fall within a run."""

    starts: Tensor
    """int64 [sequences + 1]: each sequence's first row, and then the number of rows."""
    longest: int
    """No run has more rows."""


class DecodeBatch(NamedTuple):
    """New tokens, one for each sequence unless there are `runs`.

    A sequence's own tokens start on a fresh page after its prefix's.
    """

    page_table: Tensor
    """int32 [sequences, pages]."""
    prefix_lengths: Tensor
    positions: Tensor
    """[rows]: each new token's position, which is also the last one it attends to."""
    runs: RowRuns | None = None

    @property
    def longest_run(self) -> int:
        return 1 if self.runs is None else self.runs.longest

    def row_by_row(self) -> "DecodeBatch":
        """The same tokens, each as a sequence of its own."""
        if self.runs is None:
            return self
        owners = torch.repeat_interleave(self.runs.starts.diff(), output_size=len(self.positions))
        return DecodeBatch(self.page_table[owners], self.prefix_lengths[owners], self.positions)
