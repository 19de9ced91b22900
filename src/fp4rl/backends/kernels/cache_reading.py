"""Loading a tile of the paged cache as BF16, a part of the channels at a time.

Narrow entries are read as 16-bit words: Triton regroups the terms of a dot whose operand was loaded as 8 bits.
So a head comes in halves from a BF16 or FP8 cache, and in quarters from an NVFP4 one.
"""

import triton
import triton.language as tl

from fp4rl.backends.kernels.nvfp4_cache import PAGE_ROWS, PAGE_TOKENS


@triton.constexpr_function
def _bf16_product(is_hopper: bool) -> str:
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
        + _bf16_product(is_hopper)
    )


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
        + _bf16_product(is_hopper)
    )


@triton.jit
def _widened(pairs: tl.tensor, is_high: tl.constexpr, target: tl.constexpr) -> tl.tensor:
    assembly: tl.constexpr = _widening(is_high, target.is_hopper)
    return tl.inline_asm_elementwise(assembly, "=r,r", [pairs], tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def _scale_pairs(scales: tl.tensor, width: tl.constexpr, quarter: tl.constexpr) -> tl.tensor:
    """One for each channel. A choice by tl.where would send the decoded tile through shared memory."""
    blocks: tl.constexpr = width // 16
    planes = (1 + tl.arange(0, blocks)) * PAGE_TOKENS
    if scales.shape[1] == 1:
        pairs = (tl.load(scales[:, :, None] + planes[None, :, None]) >> (quarter // 2 * 16)).to(tl.uint16)
        pairs = tl.reshape(tl.broadcast_to(pairs, [scales.numel, blocks, 16]), [scales.numel, width])
    else:
        pairs = (tl.load(scales[None, :, :] + planes[:, None, None]) >> (quarter // 2 * 16)).to(tl.uint16)
        pairs = tl.reshape(tl.broadcast_to(pairs, [blocks, 16, scales.numel]), [width, scales.numel])
    return pairs


@triton.jit
def locate(
    entries: tl.tensor,
    scales: tl.tensor,
    page_heads: tl.tensor,
    offsets: tl.tensor,
    dim: tl.constexpr,
    form: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's row of entries, and its scales, of which the first is the outer one."""
    if form == "nvfp4":
        entries += tl.cast(page_heads * PAGE_ROWS + offsets, tl.int64) * (dim // 4)
        scales += page_heads * ((1 + dim // 64) * PAGE_TOKENS) + offsets
    else:
        entries += tl.cast(page_heads * PAGE_TOKENS + offsets, tl.int64) * (
            dim // 2 if form == "fp8" else dim
        )
        scales += page_heads * PAGE_TOKENS + offsets
    return entries, scales


@triton.jit
def load_part(
    rows: tl.tensor,
    scales: tl.tensor,
    is_wide: tl.tensor,
    channels: tl.tensor,
    part: tl.constexpr,
    form: tl.constexpr,
    target: tl.constexpr,
) -> tl.tensor:
    """Without the outer scale. Tokens run along one axis of the first three arguments, `channels` along the other."""
    if form == "bf16":
        values = tl.load(rows + channels + part * channels.numel)
    elif form == "fp8":
        values = _widened(tl.load(rows + channels), part == 1, target)
    else:
        words, pairs = tl.load(rows + channels), _scale_pairs(scales, channels.numel, part)
        assembly: tl.constexpr = _decoding(part, target.is_hopper)
        values = tl.inline_asm_elementwise(
            assembly, "=r,r,r", [words, pairs], tl.bfloat16, is_pure=True, pack=2
        )
        if is_wide is not None:
            if part >= 2:
                words = tl.load(rows + PAGE_TOKENS * channels.numel + channels, is_wide, 0)
            values = tl.where(is_wide, _widened(words, part % 2 == 1, target), values)
    return values
