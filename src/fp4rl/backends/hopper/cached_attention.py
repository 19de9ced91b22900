"""Launches cached_attention.cu, which gives the bits of kernels/decoding.py."""

import functools
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.cache import NVFP4_ROWS, PAGE_TOKENS, DecodeBatch, KVCache, scale_words
from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.attention import KEY_SPAN, KEY_TILE
from fp4rl.backends.kernels.decoding import HEADS_PER_PROGRAM, most_records
from fp4rl.backends.kernels.primitives import LOG2_E, cdiv
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Heads
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

HEAD_SIZES = (64, 128)
_THREADS = 128
_PARTS = {"bf16": 1, "fp8": 2, "nvfp4": 4}


class CudaDecodingPlan(NamedTuple):
    """It changes speed, never a result."""

    height: int
    """Programs for each KV head. They share all sequences' records."""
    records: int
    """The most for a task. With 1, no sequence is shared."""
    slots: int
    """Tiles in shared memory."""


def kernel_source(heads: Heads, form: CacheFormat, slots: int) -> str:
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
        "SCORE_FACTOR": f"float({(heads.softmax_scale * LOG2_E.value).hex()})",
    }
    code = resources.files(__package__).joinpath("cached_attention.cu").read_text(encoding="utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in constants.items()) + code


def shared_bytes(dim: int, form: CacheFormat, slots: int) -> int:
    """The size of the kernel's struct Shared."""
    block_scale_words = scale_words(dim) if form == "nvfp4" else 0
    token = 2 * dim // _PARTS[form] + 4 * (1 + block_scale_words)
    return slots * 2 * KEY_TILE.value * token + 64 * (KEY_TILE.value + 8) + 16 * dim + 16


@functools.cache
def _kernel(heads: Heads, form: CacheFormat, slots: int, device: torch.device) -> nvrtc.Kernel:
    source = kernel_source(heads, form, slots)
    return nvrtc.Kernel(source, "cached_attention", _THREADS, shared_bytes(heads.dim, form, slots))


def _tasks(heads: Heads) -> int:
    """For each sequence."""
    return heads.kv * cdiv(heads.query // heads.kv, HEADS_PER_PROGRAM)


@functools.lru_cache(1024)
def choose_plan(
    sequences: int, heads: Heads, form: CacheFormat, device: torch.device
) -> CudaDecodingPlan | None:
    """From timings on an H200. None where this kernel cannot run, or Triton's is faster."""
    if heads.dim not in HEAD_SIZES or not nvrtc.can_run(device):
        return None
    tasks = sequences * _tasks(heads)
    processors = multiprocessors(device)
    if tasks <= processors:
        return CudaDecodingPlan(3 * processors // _tasks(heads), most_records(tasks), 3)
    if tasks <= 2 * processors or form == "nvfp4":
        return CudaDecodingPlan(sequences, 1, 3)
    # Here four warps repeat one softmax. That shortens a tile's wait, but wastes a full card's time.
    return CudaDecodingPlan(sequences, 1, 2) if form == "bf16" and heads.dim == 64 else None


def attend_cached(rotated: Tensor, cache: KVCache, batch: DecodeBatch, plan: CudaDecodingPlan) -> Tensor:
    heads = cache.heads
    sequences = len(rotated)
    width = _tasks(heads)
    out = rotated.new_empty(sequences, heads.query, heads.dim)
    # A record is one struct State for each thread.
    shape = (sequences * width, plan.records, _THREADS, 4 + heads.dim // 16)
    records = rotated.new_empty(shape, dtype=torch.float32) if plan.records > 1 else None
    page_table = batch.page_table.int()
    lengths = (batch.prefix_lengths.long().contiguous(), batch.positions.long().contiguous())
    table = cache.table
    tensors = (rotated.contiguous(), out, records, table.arrivals, table.addresses, page_table, *lengths)
    kernel = _kernel(heads, cache.format, plan.slots, rotated.device)
    kernel.launch((width, plan.height), tensors, (sequences, cache.layer, page_table.stride(0), plan.records))
    return out
