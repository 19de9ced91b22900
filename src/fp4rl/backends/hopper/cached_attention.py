"""Launches cached_attention.cu, which gives the bits of kernels/decoding.py."""

import functools
from importlib import resources
from typing import NamedTuple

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
_PARTS = {"bf16": 1, "fp8": 2, "nvfp4": 4}
_SHARED_BYTES = 227 << 10
_MOST_TEAMS, _LEAST_SLOTS, _MOST_SLOTS = 3, 3, 6
_RECORD_EXTRA = 4
_MOST_RECORDS, _ALL_RECORDS = 128, 1 << 17
"""For one head of one row, and for all of them, which then take a few dozen megabytes."""
_MERGED_HEADS = 4


class SharedLayout(NamedTuple):
    """How a program fills its shared memory."""

    teams: int
    slots: int
    team_bytes: int
    """The size of the kernel's struct Team."""

    @classmethod
    def of(cls, dim: int, form: CacheFormat, blocks: int) -> "SharedLayout":
        is_nvfp4 = form == "nvfp4"
        token = 2 * dim // _PARTS[form] + 4 * (1 + is_nvfp4 * scale_words(dim))
        stage = 2 * KEY_TILE.value * token + (640 if is_nvfp4 else 128)
        block = 16 * dim + KEY_TILE.value * (16 if form == "bf16" else 32) + 128
        rest = blocks * block + 384
        teams = min(_SHARED_BYTES // (_LEAST_SLOTS * stage + rest), _MOST_TEAMS)
        slots = min((_SHARED_BYTES // teams - rest) // stage, _MOST_SLOTS)
        return cls(teams, slots, slots * stage + rest)


def kernel_source(heads: Heads, form: CacheFormat, blocks: int) -> str:
    is_nvfp4 = form == "nvfp4"
    layout = SharedLayout.of(heads.dim, form, blocks)
    constants = {
        "DIM": heads.dim,
        "QUERY_HEADS": heads.query,
        "KV_HEADS": heads.kv,
        "PARTS": _PARTS[form],
        "PAGE_ROWS": NVFP4_ROWS if is_nvfp4 else PAGE_TOKENS,
        "WIDE": WIDE_POSITIONS if is_nvfp4 else 0,
        "SPAN": KEY_SPAN.value,
        "TEAMS": layout.teams,
        "SLOTS": layout.slots,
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
    teams, _, team_bytes = SharedLayout.of(heads.dim, form, blocks)
    attend = nvrtc.Kernel(source, "cached_attention", 128 * (teams + 1), teams * team_bytes, overlapped=True)
    return attend, nvrtc.Kernel(source, "merge_attention", 32 * _MERGED_HEADS, 0, overlapped=True)


def is_faster(batch: DecodeBatch, cache: KVCache, device: torch.device) -> bool:
    """Than Triton's kernel, and whether it can run at all. From timings on an H200."""
    heads = cache.heads
    if heads.dim not in HEAD_SIZES or heads.window or not nvrtc.can_run(device):
        return False
    # Triton's needs no merging once single rows fill the card, but is slow to decode four bits.
    fills_the_card = len(batch.page_table) * heads.kv > 2 * multiprocessors(device)
    return batch.runs is not None or cache.is_nvfp4 or not fills_the_card


def attend_cached(
    rotated: Tensor, cache: KVCache, batch: DecodeBatch, most_records: int | None = None
) -> Tensor:
    """`most_records` changes speed, never a result."""
    heads = cache.heads
    all_heads = len(rotated) * heads.query
    most_records = most_records or min(max(_ALL_RECORDS // all_heads, 1), _MOST_RECORDS)
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    records = rotated.new_empty(all_heads, most_records, heads.dim + _RECORD_EXTRA, dtype=torch.float32)
    page_table = batch.page_table.int()
    positions = batch.positions.long().contiguous()
    starts = None if batch.runs is None else batch.runs.starts
    places = (page_table, batch.prefix_lengths.long().contiguous(), positions, starts)
    tensors = (rotated.contiguous(), records, cache.table.addresses, *places)
    sizes = (len(page_table), cache.layer, page_table.stride(0), most_records)
    blocks = min(power_of_two(cdiv(batch.longest_run * heads.query // heads.kv, 8)), 4)
    attend, merge = _kernels(heads, cache.format, blocks, rotated.device)
    attend.launch((multiprocessors(rotated.device), 1), tensors, sizes)
    merge.launch((cdiv(all_heads, _MERGED_HEADS), 1), (records, positions, out), (all_heads, most_records))
    return out
