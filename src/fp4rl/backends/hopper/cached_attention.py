"""Launches cached_attention.cu, which gives the bits of kernels/decoding.py."""

import functools
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.cache import NVFP4_ROWS, PAGE_TOKENS, DecodeBatch, KVCache, scale_words
from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.attention import KEY_SPAN
from fp4rl.backends.kernels.decoding import column_blocks, most_records
from fp4rl.backends.kernels.primitives import LOG2_E
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Heads
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

HEAD_SIZES = (64, 128)
_PARTS = {"bf16": 1, "fp8": 2, "nvfp4": 4}


class CudaDecodingPlan(NamedTuple):
    """It changes speed, never a result."""

    height: int
    """Programs for each KV head. They share all sequences' records."""
    records: int
    """The most for a task. With 1, no sequence is shared."""
    slots: int
    """Rounds of keys and values in shared memory."""


def kernel_source(heads: Heads, form: CacheFormat, slots: int, columns: int) -> str:
    is_nvfp4 = form == "nvfp4"
    constants = {
        "DIM": heads.dim,
        "QUERY_HEADS": heads.query,
        "KV_HEADS": heads.kv,
        "PARTS": _PARTS[form],
        "PAGE_ROWS": NVFP4_ROWS if is_nvfp4 else PAGE_TOKENS,
        "WIDE": WIDE_POSITIONS if is_nvfp4 else 0,
        "SPAN": KEY_SPAN.value,
        "SLOTS": slots,
        "BLOCKS": columns // 8,
        "SCORE_FACTOR": f"float({(heads.softmax_scale * LOG2_E.value).hex()})",
    }
    code = resources.files(__package__).joinpath("cached_attention.cu").read_text(encoding="utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in constants.items()) + code


def shared_bytes(dim: int, form: CacheFormat, slots: int, columns: int) -> int:
    """The size of the kernel's struct Shared. A round has `dim` keys."""
    block_scale_words = scale_words(dim) if form == "nvfp4" else 0
    token = 2 * dim // _PARTS[form] + 4 * (1 + block_scale_words)
    for_each_column = 4 * dim + dim // 4 + 4
    return slots * 2 * dim * token + columns * for_each_column + 16 * dim + 16


def _threads(heads: Heads) -> int:
    return 2 * heads.dim


@functools.cache
def _kernel(heads: Heads, form: CacheFormat, slots: int, columns: int, device: torch.device) -> nvrtc.Kernel:
    source = kernel_source(heads, form, slots, columns)
    shared = shared_bytes(heads.dim, form, slots, columns)
    return nvrtc.Kernel(source, "cached_attention", _threads(heads), shared, overlapped=True)


@functools.lru_cache(1024)
def choose_plan(
    sequences: int, longest_run: int, heads: Heads, form: CacheFormat, device: torch.device
) -> CudaDecodingPlan | None:
    """From timings on an H100. None where this kernel cannot run, or Triton's is faster."""
    if heads.dim not in HEAD_SIZES or not nvrtc.can_run(device):
        return None
    blocks = column_blocks(heads, longest_run)[1]
    tasks = sequences * heads.kv * blocks
    processors = multiprocessors(device)
    resident = 512 // _threads(heads) * processors
    if longest_run > 1 or tasks <= 2 * processors:
        return CudaDecodingPlan(resident // heads.kv, most_records(tasks), 3)
    if form == "nvfp4":
        return CudaDecodingPlan(sequences * blocks, 1, 3)
    return CudaDecodingPlan(sequences * blocks, 1, 2) if form == "bf16" and heads.dim == 64 else None


def attend_cached(rotated: Tensor, cache: KVCache, batch: DecodeBatch, plan: CudaDecodingPlan) -> Tensor:
    heads = cache.heads
    sequences = len(batch.page_table)
    columns, blocks = column_blocks(heads, batch.longest_run)
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    # The last two sizes are those of a struct Record.
    shape = (sequences * heads.kv * blocks, plan.records, columns // 8, _threads(heads) + 4, 4)
    records = rotated.new_empty(shape, dtype=torch.float32) if plan.records > 1 else None
    page_table = batch.page_table.int()
    lengths = (batch.prefix_lengths.long().contiguous(), batch.positions.long().contiguous())
    starts = None if batch.runs is None else batch.runs.starts
    table = cache.table
    tensors = (
        rotated.contiguous(),
        out,
        records,
        table.arrivals,
        table.addresses,
        page_table,
        *lengths,
        starts,
    )
    sizes = (sequences, cache.layer, page_table.stride(0), blocks, plan.records)
    _kernel(heads, cache.format, plan.slots, columns, rotated.device).launch(
        (heads.kv, plan.height), tensors, sizes
    )
    return out
