"""Launches cached_attention.cu, which gives the bits of kernels/decoding.py."""

import functools
from importlib import resources

import torch
from torch import Tensor

from fp4rl.backends.cache import NVFP4_ROWS, PAGE_TOKENS, DecodeBatch, KVCache, scale_words
from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.attention import KEY_SPAN, KEY_TILE
from fp4rl.backends.kernels.primitives import LOG2_E, cdiv, power_of_two
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Heads
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

HEAD_SIZES = (64, 128)
_THREADS = 384
_ROUND = 2 * KEY_TILE.value
_PARTS = {"bf16": 1, "fp8": 2, "nvfp4": 4}
_SHARED_BYTES, _MOST_SLOTS = 227 << 10, 6
_RECORD_EXTRA = 4
_MOST_RECORDS, _ALL_RECORDS = 64, 1 << 17
"""For one head of one row, and for all of them, which then take a few dozen megabytes."""
_MERGED_HEADS = 4


def stage_bytes(dim: int, form: CacheFormat, blocks: int) -> int:
    """The size of the kernel's struct Stage."""
    block_scale_words = scale_words(dim) if form == "nvfp4" else 0
    token = 2 * dim // _PARTS[form] + 4 * (1 + block_scale_words)
    weights = _ROUND * 16 * (1 if form == "bf16" else 2)
    return 2 * _ROUND * token + 512 + blocks * (weights + 256) + 128


def _slots(dim: int, form: CacheFormat, blocks: int) -> int:
    return min(_SHARED_BYTES // stage_bytes(dim, form, blocks), _MOST_SLOTS)


def kernel_source(heads: Heads, form: CacheFormat, blocks: int) -> str:
    is_nvfp4 = form == "nvfp4"
    constants = {
        "DIM": heads.dim,
        "QUERY_HEADS": heads.query,
        "KV_HEADS": heads.kv,
        "PARTS": _PARTS[form],
        "PAGE_ROWS": NVFP4_ROWS if is_nvfp4 else PAGE_TOKENS,
        "WIDE": WIDE_POSITIONS if is_nvfp4 else 0,
        "SPAN": KEY_SPAN.value,
        "SLOTS": _slots(heads.dim, form, blocks),
        "MOST_BLOCKS": blocks,
        "SCORE_FACTOR": f"float({(heads.softmax_scale * LOG2_E.value).hex()})",
    }
    code = resources.files(__package__).joinpath("cached_attention.cu").read_text(encoding="utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in constants.items()) + code


@functools.cache
def _kernels(
    heads: Heads, form: CacheFormat, blocks: int, device: torch.device
) -> tuple[nvrtc.Kernel, nvrtc.Kernel]:
    """The one that attends, and the one that merges."""
    source = kernel_source(heads, form, blocks)
    shared = _slots(heads.dim, form, blocks) * stage_bytes(heads.dim, form, blocks)
    attend = nvrtc.Kernel(source, "cached_attention", _THREADS, shared, overlapped=True)
    return attend, nvrtc.Kernel(source, "merge_attention", 32 * _MERGED_HEADS, 0, overlapped=True)


def _fills_the_card(batch: DecodeBatch, heads: Heads, device: torch.device) -> bool:
    """Even if no sequence is shared among programs."""
    return len(batch.page_table) * heads.kv > 2 * multiprocessors(device)


def is_faster(batch: DecodeBatch, cache: KVCache, device: torch.device) -> bool:
    """Than Triton's kernel, and whether it can run at all. From timings on an H200."""
    heads = cache.heads
    if heads.dim not in HEAD_SIZES or heads.window or not nvrtc.can_run(device):
        return False
    if not _fills_the_card(batch, heads, device):
        return True
    return batch.runs is None and (cache.is_nvfp4 or (cache.format, heads.dim) == ("bf16", 64))


def attend_cached(
    rotated: Tensor, cache: KVCache, batch: DecodeBatch, most_records: int | None = None
) -> Tensor:
    """`most_records` changes speed, never a result. With 1, no task is shared among programs."""
    heads = cache.heads
    all_heads = len(rotated) * heads.query
    if most_records is None:
        affordable = min(max(_ALL_RECORDS // all_heads, 1), _MOST_RECORDS)
        most_records = 1 if _fills_the_card(batch, heads, rotated.device) else affordable
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    shape = (all_heads, most_records, heads.dim + _RECORD_EXTRA)
    records = rotated.new_empty(shape, dtype=torch.float32) if most_records > 1 else None
    page_table = batch.page_table.int()
    lengths = (batch.prefix_lengths.long().contiguous(), batch.positions.long().contiguous())
    starts = None if batch.runs is None else batch.runs.starts
    tensors = (rotated.contiguous(), out, records, cache.table.addresses, page_table, *lengths, starts)
    sizes = (len(page_table), cache.layer, page_table.stride(0), most_records)
    blocks = min(power_of_two(cdiv(batch.longest_run * heads.query // heads.kv, 8)), 4)
    attend, merge = _kernels(heads, cache.format, blocks, rotated.device)
    attend.launch((multiprocessors(rotated.device), 1), tensors, sizes)
    if records is not None:
        merge.launch((cdiv(all_heads, _MERGED_HEADS), 1), (records, out), (all_heads, most_records))
    return out
