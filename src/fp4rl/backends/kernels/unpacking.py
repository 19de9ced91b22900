"""Decoding tiles of NVFP4 weights: inside a product, or to expand a whole matrix.

A thread decodes whole 32-bit words of eight codes, by looking their sizes up in tables of eight bytes.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import cdiv
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.records import Quantized

# Rows, depth and warps: for the values as they lie, and transposed.
_EXPANSION_TILES = [(32, 256, 4), (64, 256, 8)]


class PackedWeight(NamedTuple):
    words: Tensor
    scale_bytes: Tensor

    @classmethod
    def of(cls, weight: Quantized) -> "PackedWeight":
        assert weight.codes is not None and weight.block_scales is not None
        return cls(
            weight.codes.contiguous().view(torch.uint32), weight.block_scales.contiguous().view(torch.uint8)
        )


@triton.jit
def _word(bits: tl.constexpr) -> tl.tensor:
    return tl.full([], bits, tl.uint32)


@triton.jit
def _select(first: tl.tensor, second: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Each of the four lowest nibbles chooses one of the two words' eight bytes."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, nibbles], tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def _times(pairs: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiplies words of two BF16 numbers, subnormals included. Adding -0 changes nothing."""
    operands = [pairs, factors, _word(0x80008000)]
    return tl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def _e4m3_products(tiny_scales: tl.tensor, even_sizes: tl.constexpr, odd_sizes: tl.constexpr) -> tl.tensor:
    """The bytes of a scale's products with four sizes, which are given as two words of BF16."""
    return _times(tiny_scales, _word(even_sizes)) >> 4 | _times(tiny_scales, _word(odd_sizes)) << 4


@triton.jit
def _decoded(words: tl.tensor, tiny_scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bits of each word's eight values, along three new axes of length 2."""
    sizes = words & 0x77777777
    sizes = tl.join(sizes, sizes >> 16)
    signs = tl.join(_select(words << 4, words, _word(0x5140)), _select(words << 4, words, _word(0x7362)))
    signs &= 0x80808080
    if dtype == tl.bfloat16:
        # The upper and lower bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        upper = _select(_word(0x3F3F3F00), _word(0x40404040), sizes) | signs
        lower = _select(_word(0xC0800000), _word(0xC0804000), sizes)
        pairs = tl.join(_select(lower, upper, _word(0x5140)), _select(lower, upper, _word(0x7362)))
        pairs = _times(pairs, _times(tiny_scales, _word(0x7B807B80))[:, :, :, None, None])
        bits = tl.join(pairs, pairs >> 16).to(tl.uint16)
    else:
        # Times (0, 1) and (0.5, 1.5), then times (2, 4) and (3, 6).
        small = _e4m3_products(tiny_scales, 0x3F800000, 0x3FC03F00)
        large = _e4m3_products(tiny_scales, 0x40804000, 0x40C04040)
        fours = _select(small[:, :, :, None], large[:, :, :, None], sizes) | signs
        pairs = tl.join(fours, fours >> 16)
        bits = tl.join(pairs, pairs >> 8).to(tl.uint8)
    return bits


@triton.jit
def unpack(
    weight: PackedWeight,
    rows: tl.tensor,
    step: tl.tensor,
    depth: tl.constexpr,
    size: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Tile number `step` of [rows, size], in BF16, or in E4M3 if the scales are FP8-exact."""
    places = step * (size // 8) + tl.arange(0, size // 8)[None, :]
    blocks = step * (size // 16) + tl.arange(0, size // 16)[None, :]
    words = tl.load(weight.words + rows[:, None] * (depth // 8) + places, places < depth // 8, 0)
    scales = tl.load(weight.scale_bytes + rows[:, None] * (depth // 16) + blocks, blocks < depth // 16, 0)
    words = tl.reshape(words, [rows.shape[0], size // 16, 2])
    # At bits 10..4, an E4M3 byte is a BF16 number 2^120 times too small.
    tiny_scales = scales.to(tl.uint32)[:, :, None] * 0x100010
    bits = tl.reshape(_decoded(words, tiny_scales, dtype), [rows.shape[0], size])
    # Triton regroups the terms of an operand that it can trace to a join or to 8-bit loads, which changes the sum.
    # It does not look past an impure instruction.
    pack: tl.constexpr = 32 // dtype.primitive_bitwidth
    bits = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], bits.dtype, is_pure=False, pack=pack)
    return bits.to(dtype, bitcast=True)


@Launcher
@triton.jit
def _expand_kernel(
    weight: PackedWeight,
    out: tl.tensor,
    height: tl.tensor,
    depth: tl.constexpr,
    tile: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    steps: tl.constexpr = (depth + tile[1] - 1) // tile[1]
    first, step = tl.program_id(1).to(tl.int64) * height, tl.program_id(0) % steps
    rows = tl.program_id(0) // steps * tile[0] + tl.arange(0, tile[0])
    values = unpack(weight, first + tl.minimum(rows, height - 1), step, depth, tile[1], out.dtype.element_ty)
    down, across = rows.to(tl.int64)[:, None], step * tile[1] + tl.arange(0, tile[1])[None, :]
    offsets = across.to(tl.int64) * height + down if transposed else down * depth + across
    tl.store(out + first * depth + offsets, values, (down < height) & (across < depth))


def expand(weight: Quantized, dtype: torch.dtype, target: Target, transposed: bool = False) -> Tensor:
    """The values of a packed NVFP4 operand, without its outer scale."""
    packed = PackedWeight.of(weight)
    *leading, height, words = packed.words.shape
    depth, (*tile, warps) = 8 * words, _EXPANSION_TILES[transposed]
    out = packed.words.new_empty(*leading, *((depth, height) if transposed else (height, depth)), dtype=dtype)
    grid = (cdiv(height, tile[0]) * cdiv(depth, tile[1]), math.prod(leading))
    _expand_kernel[grid](
        packed, out, height, depth, tuple(tile), transposed, num_warps=warps, **target.options()
    )
    return out
