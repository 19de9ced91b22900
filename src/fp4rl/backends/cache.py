"""What the layers keep of earlier tokens, in pages. Layers that keep equally many number theirs alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp4rl.backends.layout import to_device
from fp4rl.backends.records import Heads
from fp4rl.formats.elements import E4M3
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

PAGE_TOKENS = 16
SCRATCH_PAGE = 0
"""Takes the writes of rows that only pad a batch."""
MOST_TOKENS_AHEAD = 128
"""How far beyond a query a sequence's keys may be written, without pushing any out of that query's window."""
MOST_SHARED_TASKS = 4096
"""How many of attention's tasks can each be shared among several of Triton's programs."""
NVFP4_ROWS = PAGE_TOKENS + WIDE_POSITIONS
NVFP4_SHIFT = 8
"""Four-bit entries are read 2^8 too small, and their outer scales are stored as much too large."""
SCALE_BYTE_OFFSET = (0x6000 >> 5) - 4 * (126 - NVFP4_SHIFT)
"""A block scale's FP32 exponent and top two mantissa bits, less this, are bits 12..5 of the decoder's BF16 factor."""


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def scale_words(dim: int) -> int:
    return -(-dim // 64)


class AddressTable:
    """Kernels find each layer's tensors through it, which lets a captured CUDA graph outlive an allocation."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.addresses = torch.zeros(layers, 2, dtype=torch.int64, device=device)
        self.arrivals = torch.zeros(MOST_SHARED_TASKS, dtype=torch.int32, device=device)
        """For a kernel's programs that share a sequence, to find the last of them. Zero between launches."""


class PageUse(NamedTuple):
    """How a layer fills pages. A prefix and a sequence's own tokens each start on a page of their own."""

    ring: int | None = None
    """After so many pages, each of them writes over its first again."""
    holds_states: bool = False
    """Whether a page stands for all tokens so far. A sequence then starts with a copy of its prefix's."""

    def held(self, pages: int) -> int:
        """How many different ones stand behind so many entries of a page table."""
        return pages if self.ring is None else min(pages, self.ring)


class LayerCache(Protocol):
    """One mixer's part of a PagedCache. Only that calls grow(), because the address table must follow."""

    use: PageUse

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
        self.use = PageUse(pages_for(heads.window + MOST_TOKENS_AHEAD) if heads.window else None)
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
        return bytes_per_page(self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.entries, self.scales

    def grow(self, pages: int) -> None:
        self.entries = grown(self.entries, pages)
        self.scales = grown(self.scales, pages)

    def release(self) -> None:
        self.entries = self._no_entries
        self.scales = self._no_scales


def bytes_per_page(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape[1:]) * tensor.itemsize for tensor in tensors)


def grown(stored: Tensor, pages: int) -> Tensor:
    larger = stored.new_empty(pages, *stored.shape[1:])
    if len(stored):
        larger[: len(stored)] = stored
    return larger


class Pool(NamedTuple):
    """The layers that use pages alike, and so share a page table."""

    use: PageUse
    layers: tuple[LayerCache, ...]
    page_bytes: int
    """Summed once, since the planner of drafts reads it for every pass that it prices."""

    @classmethod
    def of(cls, use: PageUse, layers: Sequence[LayerCache]) -> "Pool":
        own = tuple(layer for layer in layers if layer.use == use)
        return cls(use, own, sum(layer.page_bytes for layer in own))


class PagedCache:
    """Every layer's cache. Memory is held only between grow() and release(), so that training can use it otherwise."""

    def __init__(self, layers: Sequence[LayerCache], table: AddressTable) -> None:
        self.layers = tuple(layers)
        self.table = table
        self._uses = sorted({layer.use for layer in layers}, key=lambda use: use.ring or math.inf)
        self.pools = [Pool.of(use, layers) for use in self._uses]
        """From the shortest ring to the longest, and then the pool without one."""

    def pool_of(self, layer: LayerCache) -> int:
        return self._uses.index(layer.use)

    @property
    def holds_states(self) -> bool:
        return any(use.holds_states for use in self._uses)

    def bytes_for(self, tokens: int) -> int:
        """What a prefix of this length takes, or as many of a sequence's own tokens."""
        return sum(pool.page_bytes * pool.use.held(pages_for(tokens)) for pool in self.pools)

    @property
    def held_bytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors)

    def grow(self, pages: int, pool: int = 0) -> None:
        """Keeps what is stored. It moves a layer at a time, so the old cache and the new need not fit together."""
        for layer in self.pools[pool].layers:
            layer.grow(pages)
        addresses = torch.tensor([[tensor.data_ptr() for tensor in layer.tensors] for layer in self.layers])
        self.table.addresses.copy_(to_device(addresses, self.table.addresses.device))

    def copy_pages(self, pool: int, sources: Tensor, targets: Tensor) -> None:
        for layer in self.pools[pool].layers:
            for tensor in layer.tensors:
                tensor[targets] = tensor[sources]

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
