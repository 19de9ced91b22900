"""Launches cached_attention.cu, which gives the bits of kernels/decoding.py, and merges its records."""

import functools
from importlib import resources

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.cache import NVFP4_ROWS, PAGE_TOKENS, DecodeBatch, KVCache, scale_words
from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.attention import KEY_SPAN, KEY_TILE, NO_SCORE, merging_factors
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import LOG2_E, STABLE, await_inputs, cdiv, power_of_two, zeros
from fp4rl.backends.kernels.target import HOPPER
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Heads
from fp4rl.formats.nvfp4_heads import WIDE_POSITIONS
from fp4rl.recipes import CacheFormat

HEAD_SIZES = (64, 128)
_THREADS = 384
_ROUND = 2 * KEY_TILE.value
_PARTS = {"bf16": 1, "fp8": 2, "nvfp4": 4}
_SHARED_BYTES, _MOST_SLOTS = 227 << 10, 6
_RECORD_EXTRA = tl.constexpr(4)
_MOST_RECORDS, _ALL_RECORDS = 64, 1 << 17
"""For one head of one row, and for all of them, which then take a few dozen megabytes."""
_MERGED_HEADS, _RECORDS_AT_ONCE = 4, tl.constexpr(8)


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
def _kernel(heads: Heads, form: CacheFormat, blocks: int, device: torch.device) -> nvrtc.Kernel:
    shared = _slots(heads.dim, form, blocks) * stage_bytes(heads.dim, form, blocks)
    return nvrtc.Kernel(
        kernel_source(heads, form, blocks), "cached_attention", _THREADS, shared, overlapped=True
    )


@Launcher
@triton.jit(do_not_specialize=["all_heads", "most_records"])
def _merge_attention_kernel(
    records: tl.tensor,
    out: tl.tensor,
    all_heads: tl.tensor,
    most_records: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    size: tl.constexpr = dim + _RECORD_EXTRA
    head = tl.minimum(tl.program_id(0) * block + tl.arange(0, block), all_heads - 1)[:, None]
    channels = tl.arange(0, dim)[None, :]
    own = records + head * most_records * size
    count = tl.load(own + dim + 2).to(tl.int32)
    top, total, sums = zeros(block, 1) + NO_SCORE, zeros(block, 1), zeros(block, dim)
    for first in range(0, tl.max(count), _RECORDS_AT_ONCE):
        # Unrolled, so that the reads wait for L2 together.
        for offset in tl.static_range(_RECORDS_AT_ONCE):
            record, exists = own + (first + offset) * size, first + offset < count
            top, earlier_factor, later_factor = merging_factors(top, tl.load(record + dim, exists, NO_SCORE))
            total = total * earlier_factor + tl.load(record + dim + 1, exists, 0.0) * later_factor
            sums = sums * earlier_factor + tl.load(record + channels, exists, 0.0) * later_factor
    tl.store(out + head * dim + channels, sums * (1.0 / total))


def is_faster(batch: DecodeBatch, cache: KVCache, device: torch.device) -> bool:
    """Than Triton's kernel, and whether it can run at all. From timings on an H200."""
    if cache.heads.dim not in HEAD_SIZES or not nvrtc.can_run(device):
        return False
    fills_the_card = len(batch.page_table) * cache.heads.kv > 2 * multiprocessors(device)
    return batch.runs is not None or cache.is_nvfp4 or not fills_the_card


def attend_cached(
    rotated: Tensor, cache: KVCache, batch: DecodeBatch, most_records: int | None = None
) -> Tensor:
    """`most_records` changes speed, never a result. With 1, no task is shared among programs."""
    heads = cache.heads
    all_heads = len(rotated) * heads.query
    most_records = most_records or min(max(_ALL_RECORDS // all_heads, 1), _MOST_RECORDS)
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    shape = (all_heads, most_records, heads.dim + _RECORD_EXTRA.value)
    records = rotated.new_empty(shape, dtype=torch.float32) if most_records > 1 else None
    page_table = batch.page_table.int()
    lengths = (batch.prefix_lengths.long().contiguous(), batch.positions.long().contiguous())
    starts = None if batch.runs is None else batch.runs.starts
    tensors = (rotated.contiguous(), out, records, cache.table.addresses, page_table, *lengths, starts)
    sizes = (len(page_table), cache.layer, page_table.stride(0), most_records)
    blocks = min(power_of_two(cdiv(batch.longest_run * heads.query // heads.kv, 8)), 4)
    _kernel(heads, cache.format, blocks, rotated.device).launch(
        (multiprocessors(rotated.device), 1), tensors, sizes
    )
    if records is not None:
        launch = STABLE | HOPPER.options(overlapped=True)
        _merge_attention_kernel[(cdiv(all_heads, _MERGED_HEADS),)](
            records, out, all_heads, most_records, heads.dim, _MERGED_HEADS, HOPPER, **launch
        )
    return out
