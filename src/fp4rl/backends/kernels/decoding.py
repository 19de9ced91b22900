"""Attention of one new token over the paged cache, bit-equal to the full pass in attention.py.

Tiles are transposed, [keys, query heads], so that no warp repeats another's work. An FP8 cache is read as
16-bit pairs of channels: Triton regroups the terms of a dot whose operand was loaded as 8 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.cache import DecodeBatch, PagedCache
from fp4rl.backends.kernels.attention import KEY_TILE
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import LOG2_E, STABLE, cache_pointer, cdiv, zeros
from fp4rl.backends.kernels.rotary import PAGE_TOKENS
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.tiling import multiprocessors

HEADS_PER_PROGRAM = 8
_WARPS = 2


@triton.constexpr_function
def bf16_product(is_hopper: bool) -> str:
    """Older cards multiply BF16 only on the way to an addition, and adding -0 changes nothing."""
    fused = "mov.b32 sign, 0x80008000; fma.rn.bf16x2 $0, bits, factor, sign; }"
    return "mul.rn.bf16x2 $0, bits, factor; }" if is_hopper else fused


@triton.constexpr_function
def _widening(is_high: bool, is_hopper: bool) -> str:
    """With an E4M3 byte's sign at bit 15 and its other bits at 10..4, it is a BF16 number 2^120 times too small."""
    low = "shl.b32 sign, $1, 8; and.b32 sign, sign, 0x80008000; shl.b32 bits, $1, 4; "
    high = "and.b32 sign, $1, 0x80008000; shr.b32 bits, $1, 4; "
    return (
        "{ .reg .b32 sign, bits, factor; "
        + (high if is_high else low)
        + "lop3.b32 bits, bits, 0x07f007f0, sign, 0xea; mov.b32 factor, 0x7b807b80; "
        + bf16_product(is_hopper)
    )


@triton.jit
def widened(pairs: tl.tensor, is_high: tl.constexpr, target: tl.constexpr) -> tl.tensor:
    assembly: tl.constexpr = _widening(is_high, target.is_hopper)
    return tl.inline_asm_elementwise(assembly, "=r,r", [pairs], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def _halves(
    at: tl.tensor, half: tl.constexpr, is_fp8: tl.constexpr, target: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and second half of the channels, in BF16. `at` points to the first half's."""
    if is_fp8:
        pairs = tl.load(at)
        low, high = widened(pairs, False, target), widened(pairs, True, target)
    else:
        low, high = tl.load(at), tl.load(at + half)
    return low, high


@Launcher
@triton.jit(
    do_not_specialize=["layer", "table_stride"],
    do_not_specialize_on_alignment=["prefix_lengths", "positions"],
)
def _decoding_kernel(
    rotated: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    prefix_lengths: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    is_fp8: tl.constexpr,
    heads: tl.constexpr,
    block: tl.constexpr,
    total_rows: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """One program for each sequence and KV head."""
    group: tl.constexpr = heads.query // heads.kv
    half: tl.constexpr = heads.dim // 2
    row_size: tl.constexpr = half if is_fp8 else heads.dim
    to_values: tl.constexpr = heads.kv * PAGE_TOKENS
    sequence, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    member = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    channels = (kv_head * group + member) * heads.dim + tl.arange(0, half)[:, None]
    queries = rotated + sequence * ((heads.query + 2 * heads.kv) * heads.dim) + channels
    q_low, q_high = tl.load(queries, member < group, 0.0), tl.load(queries + half, member < group, 0.0)
    entries = cache_pointer(addresses + 2 * layer, tl.uint16 if is_fp8 else tl.bfloat16)
    scales = cache_pointer(addresses + 2 * layer + 1, tl.float32)
    last = tl.load(positions + sequence).to(tl.int32)
    prefix_length = tl.load(prefix_lengths + sequence).to(tl.int32)
    padding = -prefix_length & (PAGE_TOKENS - 1)
    pages = page_table + sequence * table_stride
    ones = tl.full([total_rows, KEY_TILE], 1.0, tl.bfloat16)
    top = tl.full([block], float("-inf"), tl.float32)
    totals, out_low, out_high = zeros(total_rows, block), zeros(half, block), zeros(half, block)
    for first in range(0, last + 1, KEY_TILE):
        keys = first + tl.arange(0, KEY_TILE)
        # Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
        place = tl.minimum(keys, last)
        place = tl.where(place < prefix_length, place, place + padding).to(tl.uint32)
        page = tl.load(pages + place // PAGE_TOKENS)
        entry = (page * (2 * heads.kv) + kv_head) * PAGE_TOKENS + (place % PAGE_TOKENS).to(tl.int32)
        rows = entries + entry.to(tl.int64) * row_size
        low, high = _halves(rows[:, None] + tl.arange(0, half)[None, :], half, is_fp8, target)
        scores = tl.dot(high, q_high, tl.dot(low, q_low))
        if is_fp8:
            scores *= tl.load(scales + entry)[:, None]
        scores = tl.where((keys <= last)[:, None], scores * (heads.softmax_scale * LOG2_E), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        decay, weights = tl.exp2(top - new_top)[None, :], tl.exp2(scores - new_top[None, :])
        top = new_top
        totals = tl.dot(ones, weights.to(tl.bfloat16), totals * decay)
        if is_fp8:
            weights *= tl.load(scales + entry + to_values)[:, None]
        low, high = _halves(
            rows[None, :] + to_values * row_size + tl.arange(0, half)[:, None], half, is_fp8, target
        )
        out_low = tl.dot(low, weights.to(tl.bfloat16), out_low * decay)
        out_high = tl.dot(high, weights.to(tl.bfloat16), out_high * decay)
    inverse = (1.0 / tl.max(totals, 0))[None, :]
    results = out + sequence * (heads.query * heads.dim) + channels
    tl.store(results, out_low * inverse, member < group)
    tl.store(results + half, out_high * inverse, member < group)


def attend_cached(
    rotated: Tensor, cache: PagedCache, layer: int, batch: DecodeBatch, target: Target = HOPPER
) -> Tensor:
    heads = cache.heads
    out = rotated.new_empty(len(rotated), heads.query, heads.dim, dtype=torch.bfloat16)
    programs = len(rotated) * heads.kv
    # Over an FP8 cache, many programs hide latency better than a deep pipeline does, and both do not fit.
    stages = 3 if cache.is_fp8 and programs > 2 * multiprocessors(rotated.device) else 5
    pages = (cache.addresses, layer, batch.page_table, batch.page_table.stride(0))
    tensors = (rotated, *pages, batch.prefix_lengths, batch.positions, out)
    _decoding_kernel[(programs, cdiv(heads.query // heads.kv, HEADS_PER_PROGRAM))](
        *tensors,
        cache.is_fp8,
        heads,
        HEADS_PER_PROGRAM,
        16 * _WARPS,
        target,
        num_warps=_WARPS,
        num_stages=stages,
        **STABLE,
        **target.options(),
    )
    return out
