"""Tile shapes for the GEMM kernel, from timings on an H100. They change speed, never a result."""

import functools
from typing import NamedTuple

import torch
import triton

SHORT_ROWS = 256
"""Up to here a product is bound by reading its weights."""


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


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def choose_tiling(
    rows: int, columns: int, depth: int, itemsize: int, experts: int, out_itemsize: int
) -> Tiling:
    rows_each = triton.cdiv(rows, max(experts, 1))
    if rows_each <= (32 if experts else SHORT_ROWS):
        tile_rows = min(max(triton.next_power_of_2(rows_each), 16), 64)
        return Tiling(tile_rows, 64, 256 // itemsize, warps=4, stages=5, swapped=True)
    by_tma = {"left_by_tma": True, "right_by_tma": True, "out_by_tma": True}
    return Tiling(128, 128, 128 // itemsize, warps=4, stages=3, **by_tma)
