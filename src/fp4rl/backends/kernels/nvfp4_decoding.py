"""Attention of one new token over an NVFP4 cache, bit-equal to the full pass in attention.py.

It takes the steps of decoding.py, with a head in four quarters. Only the first tile of keys can hold wide positions.
"""

import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.cache import DecodeBatch, PagedCache
from fp4rl.backends.kernels.attention import KEY_TILE
from fp4rl.backends.kernels.decoding import HEADS_PER_PROGRAM, bf16_product, widened
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.nvfp4_cache import PAGE_ROWS, PAGE_TOKENS, WIDE_POSITIONS
from fp4rl.backends.kernels.primitives import LOG2_E, STABLE, cache_pointer, cdiv, zeros
from fp4rl.backends.kernels.target import HOPPER, Target


@triton.constexpr_function
def _decoding(quarter: int, is_hopper: bool) -> str:
    """With an E2M1 code's sign at bit 15 and its other bits at 8..6, it is a BF16 number 2^126 times too small.

    $2 holds the scale bytes of two quarters. Each is bits 12..5 of the BF16 factor that undoes most of that.
    """
    distance = 6 - 4 * quarter
    return (
        f"{{ .reg .b32 sign, bits, factor; shl.b32 sign, $1, {12 - 4 * quarter}; and.b32 sign, sign, 0x80008000; "
        f"{'shl' if distance > 0 else 'shr'}.b32 bits, $1, {abs(distance)}; "
        "lop3.b32 bits, bits, 0x01c001c0, sign, 0xea; "
        + ("shr.b32 factor, $2, 3; " if quarter % 2 else "shl.b32 factor, $2, 5; ")
        + "lop3.b32 factor, factor, 0x1fe01fe0, 0x60006000, 0xea; "
        + bf16_product(is_hopper)
    )


@triton.jit
def _scale_pairs(scales: tl.tensor, width: tl.constexpr, quarter: tl.constexpr) -> tl.tensor:
    """One for each channel. A choice by tl.where would send the decoded tile through shared memory."""
    blocks: tl.constexpr = width // 16
    planes = (1 + tl.arange(0, blocks)) * PAGE_TOKENS
    if scales.shape[1] == 1:
        pairs = (tl.load(scales[:, :, None] + planes[None, :, None]) >> (quarter // 2 * 16)).to(tl.uint16)
        pairs = tl.reshape(tl.broadcast_to(pairs, [KEY_TILE, blocks, 16]), [KEY_TILE, width])
    else:
        pairs = (tl.load(scales[None, :, :] + planes[:, None, None]) >> (quarter // 2 * 16)).to(tl.uint16)
        pairs = tl.reshape(tl.broadcast_to(pairs, [blocks, 16, KEY_TILE]), [width, KEY_TILE])
    return pairs


@triton.jit
def _quarter(
    rows: tl.tensor,
    scales: tl.tensor,
    is_wide: tl.tensor,
    channels: tl.tensor,
    quarter: tl.constexpr,
    target: tl.constexpr,
) -> tl.tensor:
    """In BF16. The keys run along one axis of the first three arguments, and `channels` along the other."""
    words, pairs = tl.load(rows + channels), _scale_pairs(scales, channels.numel, quarter)
    assembly: tl.constexpr = _decoding(quarter, target.is_hopper)
    values = tl.inline_asm_elementwise(assembly, "=r,r,r", [words, pairs], tl.bfloat16, is_pure=True, pack=2)
    if is_wide is not None:
        if quarter >= 2:
            words = tl.load(rows + PAGE_TOKENS * channels.numel + channels, is_wide, 0)
        values = tl.where(is_wide, widened(words, quarter % 2 == 1, target), values)
    return values


@triton.jit
def _absorb(
    state: list[tl.tensor],
    queries: list[tl.tensor],
    stored: list[tl.tensor],
    first: tl.tensor,
    is_first_tile: tl.constexpr,
    heads: tl.constexpr,
    target: tl.constexpr,
) -> list[tl.tensor]:
    width: tl.constexpr = heads.dim // 4
    planes: tl.constexpr = 1 + heads.dim // 64
    entries, all_scales, pages, kv_head, prefix_length, last = stored
    keys, channels = first + tl.arange(0, KEY_TILE), tl.arange(0, width)
    # Past the end the last token repeats: unwritten memory may hold NaN, and zero times NaN is NaN.
    position = tl.minimum(keys, last)
    place = tl.where(position < prefix_length, position, position + (-prefix_length & (PAGE_TOKENS - 1)))
    page_head = (tl.load(pages + place.to(tl.uint32) // PAGE_TOKENS) * (2 * heads.kv) + kv_head).to(tl.int64)
    rows = entries + (page_head * PAGE_ROWS + (place & (PAGE_TOKENS - 1))) * width
    scales = all_scales + page_head * (planes * PAGE_TOKENS) + (place & (PAGE_TOKENS - 1))
    wide_keys = (position < WIDE_POSITIONS)[:, None] if is_first_tile else None
    scores = zeros(KEY_TILE, state[0].shape[0])
    for quarter in tl.static_range(4):
        part = _quarter(rows[:, None], scales[:, None], wide_keys, channels[None, :], quarter, target)
        scores = tl.dot(part, queries[quarter], scores)
    scores *= tl.load(scales).to(tl.float32, bitcast=True)[:, None]
    scores = tl.where((keys <= last)[:, None], scores * (heads.softmax_scale * LOG2_E), float("-inf"))
    top = tl.maximum(state[0], tl.max(scores, 0))
    decay, weights = tl.exp2(state[0] - top)[None, :], tl.exp2(scores - top[None, :])
    ones = tl.full([width, KEY_TILE], 1.0, tl.bfloat16)
    absorbed = [top, tl.dot(ones, weights.to(tl.bfloat16), state[1] * decay)]
    rows, scales = rows + heads.kv * PAGE_ROWS * width, scales + heads.kv * planes * PAGE_TOKENS
    weights = (weights * tl.load(scales).to(tl.float32, bitcast=True)[:, None]).to(tl.bfloat16)
    wide_values = (position < WIDE_POSITIONS)[None, :] if is_first_tile else None
    for quarter in tl.static_range(4):
        part = _quarter(rows[None, :], scales[None, :], wide_values, channels[:, None], quarter, target)
        absorbed += [tl.dot(part, weights, state[2 + quarter] * decay)]
    return absorbed


@Launcher
@triton.jit(
    do_not_specialize=["layer", "table_stride"],
    do_not_specialize_on_alignment=["prefix_lengths", "positions"],
)
def _nvfp4_decoding_kernel(
    rotated: tl.tensor,
    out: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    table_stride: tl.tensor,
    page_table: tl.tensor,
    prefix_lengths: tl.tensor,
    positions: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
    target: tl.constexpr,
) -> None:
    group: tl.constexpr = heads.query // heads.kv
    width: tl.constexpr = heads.dim // 4
    sequence, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    member = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    channels = (kv_head * group + member) * heads.dim + tl.arange(0, width)[:, None]
    own = rotated + sequence * ((heads.query + 2 * heads.kv) * heads.dim) + channels
    queries = [tl.load(own + quarter * width, member < group, 0.0) for quarter in (0, 1, 2, 3)]
    last = tl.load(positions + sequence).to(tl.int32)
    stored = [
        cache_pointer(addresses + 2 * layer, tl.uint16),
        cache_pointer(addresses + 2 * layer + 1, tl.int32),
        page_table + sequence * table_stride,
        kv_head,
        tl.load(prefix_lengths + sequence).to(tl.int32),
        last,
    ]
    empty = zeros(width, block)
    # The greatest score, the weights' total in every row, and the four quarters of the output.
    state = [tl.full([block], float("-inf"), tl.float32), empty, empty, empty, empty, empty]
    state = _absorb(state, queries, stored, 0, True, heads, target)
    for first in range(KEY_TILE, last + 1, KEY_TILE):
        state = _absorb(state, queries, stored, first, False, heads, target)
    inverse = (1.0 / tl.max(state[1], 0))[None, :]
    for quarter in tl.static_range(4):
        at = out + sequence * (heads.query * heads.dim) + channels + quarter * width
        tl.store(at, state[2 + quarter] * inverse, member < group)


def attend_cached(
    rotated: Tensor, cache: PagedCache, layer: int, batch: DecodeBatch, target: Target = HOPPER
) -> Tensor:
    heads = cache.heads
    out = rotated.new_empty(len(rotated), heads.query, heads.dim)
    # Each warp takes 16 channels of a quarter. The stages were chosen without timings.
    launch = STABLE | target.options() | {"num_warps": heads.dim // 64, "num_stages": 3}
    _nvfp4_decoding_kernel[(len(rotated) * heads.kv, cdiv(heads.query // heads.kv, HEADS_PER_PROGRAM))](
        rotated,
        out,
        cache.addresses,
        layer,
        batch.page_table.stride(0),
        *batch,
        heads,
        HEADS_PER_PROGRAM,
        target,
        **launch,
    )
    return out
