"""Decoding a tile of NVFP4 weights inside a product, to the very values that expanding them would give.

A thread decodes whole 32-bit words of eight codes, by looking their sizes up in tables of eight bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.records import Quantized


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
