"""Tile shapes for the GEMM kernel. They change speed, never a result."""

import functools
from typing import NamedTuple

import torch

from fp4rl.backends.kernels.primitives import cdiv, power_of_two

SHORT_ROWS = 256
"""Up to here a product is bound by reading its weights."""

DECODING_ROWS = 512
"""Up to here FP8 products still gain from short tiles, and from starting early. Passes with drafts get so large."""

PREFETCHED_BYTES = 6 << 20
"""About what can be read of a weight while the small kernel before its product runs."""

# For each number of rows in a short tile: bytes of depth in a pipeline stage, and stages.
_ALONE = {16: (512, 4), 32: (512, 4), 64: (256, 6), 128: (256, 4)}
_SHARING = {16: (256, 3), 32: (256, 3), 64: (128, 4), 128: (128, 3)}


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False
    persistent: bool = False
    left_by_tma: bool = False
    right_by_tma: bool = False
    out_by_tma: bool = False
    out_columns: int = 64
    overlapped: bool = False
    """Start while the kernel before still runs."""
    prefetched: int = 0
    """Bytes of each row of a dense weight that are asked into L2 meanwhile."""
    waits_late: bool = False
    """Read at once, and wait for that kernel only before writing."""


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def _short_tiling(rows: int, columns: int, itemsize: int, processors: int) -> Tiling:
    """If all tiles run at once, each gets a multiprocessor and a deep pipeline. If not, three share one."""
    column_tiles = cdiv(columns, 64)
    tallest = max(power_of_two(rows), 16)
    fitting = [size for size in _ALONE if size <= tallest and column_tiles * cdiv(rows, size) <= processors]
    size = fitting[0] if fitting else min(tallest, 128)
    # TMA is slow to fill a tile beyond the last row.
    while not fitting and rows % size and rows % 32 == 0:
        size //= 2
    depth_bytes, stages = (_ALONE if fitting else _SHARING)[size]
    prefetched = PREFETCHED_BYTES // columns // 256 * 256
    tiling = Tiling(size, 64, depth_bytes // itemsize, 4, stages, swapped=True)
    if rows > SHORT_ROWS and not fitting:
        is_alone = cdiv(rows, 128) * cdiv(columns, 128) <= processors
        tiling = Tiling(128, 128, 128 // itemsize, 8, 6 if is_alone else 3)
    return tiling._replace(left_by_tma=True, right_by_tma=True, overlapped=True, prefetched=prefetched)


def _busy_share(tiles: int, processors: int) -> float:
    return tiles / (cdiv(tiles, processors) * processors)


@functools.lru_cache(4096)
def choose_tiling(
    rows: int, columns: int, itemsize: int, experts: int, out_itemsize: int, device: torch.device
) -> Tiling:
    """For Hopper, from timings on an H100."""
    processors, depth = multiprocessors(device), 128 // itemsize
    if experts and rows <= 32 * experts:
        size = 16 if rows <= 8 * experts else 32
        return Tiling(size, 64, 2 * depth, 4, 3, swapped=True, right_by_tma=True, overlapped=True)
    if not experts and rows <= (DECODING_ROWS if itemsize == 1 else SHORT_ROWS):
        return _short_tiling(rows, columns, itemsize, processors)
    large = functools.partial(Tiling, persistent=True, left_by_tma=True, right_by_tma=True, out_by_tma=True)
    narrow, wide = (_busy_share(cdiv(rows, 128) * cdiv(columns, size), processors) for size in (128, 256))
    # Wide tiles run about 7% faster, unless their last wave is thin or FP32 results make the epilogue long.
    # With experts, those results would not even fit in shared memory.
    if columns <= 128 or out_itemsize == 4 or (not experts and narrow > 1.07 * wide):
        return large(128, 128, depth, warps=4, stages=5, out_columns=64)
    if experts:
        return large(128, 256, depth, warps=8, stages=4)
    return large(128, 256, depth, warps=8, stages=3, out_columns=128)


@functools.lru_cache(4096)
def portable_tiling(
    rows: int, columns: int, itemsize: int, experts: int, is_packed: bool, device: torch.device
) -> Tiling:
    """Within 99 KB of shared memory. Only the short tiles of packed experts have been timed, on an H200."""
    if rows > (32 * experts or SHORT_ROWS):
        if is_packed:
            return Tiling(128, 128, 128 // itemsize, warps=8, stages=3)
        return Tiling(128, 128, 64 // itemsize, warps=4, stages=4)
    # Reading weights is the limit. Several such programs share a multiprocessor, so one decodes while others wait.
    depth = 256 // itemsize
    if experts:
        size = min(max(power_of_two(cdiv(2 * rows, experts)), 8), 32)
        if is_packed and (size, itemsize) == (8, 1):
            return Tiling(size, 32, 128, warps=1, stages=3, swapped=True)
        return Tiling(size, 64, depth, warps=4, stages=3, swapped=True)
    size = min(max(power_of_two(rows), 16), 32 if is_packed else 64)
    if cdiv(rows, size) * cdiv(columns, 64) > multiprocessors(device):
        return Tiling(size, 64, depth, warps=4, stages=3, swapped=True)
    # K may not be split, so only smaller tiles spread a narrow matrix over the card.
    return Tiling(16, 32, depth, warps=4, stages=6, swapped=True)


def shallow_tiling(rows: int, depth: int, experts: int) -> Tiling:
    """For adding a product of few terms to a matrix. Its time goes into that matrix, so many small tiles share a
    multiprocessor. It stores without TMA, which could only add atomically. From timings on an H200.
    """
    depth = min(max(power_of_two(depth), 16), 64)
    if rows <= (32 * experts or SHORT_ROWS):
        return Tiling(16, 256 if experts else 64, depth, 4, 1, swapped=True, overlapped=True)
    return Tiling(64, 128, depth, 4, 1)
