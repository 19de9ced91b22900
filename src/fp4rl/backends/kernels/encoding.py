"""The formats' arithmetic as device functions. Each mirrors fp4rl.formats operation for operation."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4rl.backends.kernels.primitives import (
    FP32_MAX,
    as_bits,
    as_float,
    covering_exponent,
    e8m0_value,
    encode_scale,
    magnitude_bits,
    narrow_e4m3,
    pair_sum,
    round_e4m3,
)
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import Quantized
from fp4rl.formats import calibrated_scales, scale_rules
from fp4rl.formats.elements import E4M3
from fp4rl.recipes import Operand

ALMOST_ONE_SIXTH = tl.constexpr(scale_rules.ALMOST_ONE_SIXTH)

# An FP8-exact scale is handled as its "rank": the FP32 exponent and top two mantissa bits.
_LOWEST_RANK = tl.constexpr((127 - 8) * 4)
_HIGHEST_RANK = tl.constexpr((127 + 6) * 4)

_FP8_EXACT_BELOW, _FP8_EXACT_ABOVE = map(tl.constexpr, calibrated_scales.FP8_EXACT_SEARCH)
_E4M3_BELOW, _E4M3_ABOVE = map(tl.constexpr, calibrated_scales.E4M3_SEARCH)
# An E4M3 number's byte is its FP32 exponent and top three mantissa bits, less this.
_E4M3_OFFSET = tl.constexpr((127 - 7) * 8)


class Encoding(NamedTuple):
    """An operand as the constants that the kernels take."""

    rule: str
    peak: float
    block: int
    is_hopper: bool = True


class Pointers(NamedTuple):
    """A Quantized as a kernel's argument. Triton's tuples keep the name `values` for themselves."""

    expanded: tl.tensor
    scale: tl.tensor
    codes: tl.tensor
    block_scales: tl.tensor
    amax: tl.tensor

    @classmethod
    def of(cls, quantized: Quantized, target: Target = HOPPER) -> "Pointers":
        parts = (quantized.values if quantized.is_expanded else None, *quantized[1:])
        if target.has_e4m3:
            return cls(*parts)
        return cls(*(p.view(torch.int8) if p is not None and p.dtype == E4M3 else p for p in parts))


def encoding(operand: Operand, target: Target = HOPPER) -> Encoding:
    rule = operand.scales if operand.format == "nvfp4" else operand.format
    return Encoding(rule, operand.peak, 32 if operand.format == "mxfp8" else 16, target.is_hopper)


def has_kernel(operand: Operand) -> bool:
    return operand.block == "1x16" and operand.rounding == "nearest"


def allocate(
    shape: tuple[int, ...], operand: Operand, pack: bool, device: torch.device, target: Target = HOPPER
) -> Quantized:
    *leading, rows, width = shape

    def empty(dtype: torch.dtype, *size: int) -> torch.Tensor:
        return torch.empty(*leading, *size, dtype=dtype, device=device)

    values = empty(target.values_dtype(operand), rows, width)
    scale = amax = codes = block_scales = None
    if operand.has_outer_scale:
        scale, amax = (empty(torch.float32, rows if operand.outer == "row" else 1) for _ in range(2))
    if pack and operand.format == "nvfp4":
        codes, block_scales = empty(torch.uint8, rows, width // 2), empty(E4M3, rows, width // 16)
    if pack and operand.format == "mxfp8":
        codes, block_scales = empty(E4M3, rows, width), empty(torch.uint8, rows, width // 32)
    if pack and operand.format == "fp8" and not target.has_e4m3:
        codes = empty(E4M3, rows, width)
    return Quantized(values, scale, codes, block_scales, amax)


@triton.jit
def round_e2m1(x: tl.tensor) -> tl.tensor:
    x = tl.clamp(x, -6.0, 6.0)
    binade = as_float(tl.maximum(as_bits(x) & 0x7F800000, 0x3F800000))
    return tl.fma(binade, -6291456.0, tl.fma(binade, 6291456.0, x))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _divided(x: tl.tensor, scales: tl.tensor, encode: tl.tensor) -> tl.tensor:
    return x * tl.minimum(_reciprocal(scales * _reciprocal(encode)), FP32_MAX)[:, None]


@triton.jit
def _sum_in_order(total: tl.tensor, x: tl.tensor) -> tl.tensor:
    if x.shape[1] == 1:
        total += tl.reshape(x, [x.shape[0]])
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), (0, 2, 1)))
        total = _sum_in_order(_sum_in_order(total, first), second)
    return total


@triton.jit
def _decoding_error(x: tl.tensor, scales: tl.tensor, amax: tl.tensor, form: tl.constexpr) -> tl.tensor:
    elements = round_e2m1(_divided(x, scales, encode_scale(amax, form.peak)))
    misses = tl.div_rn(elements * scales[:, None] * amax, tl.full(x.shape, form.peak, tl.float32)) - x
    errors = misses * misses if form.rule == "four_over_six_mse" else tl.abs(misses)
    return _sum_in_order(tl.zeros_like(scales), errors)


@triton.jit
def _allowed_at_or_above(rank: tl.tensor) -> tl.tensor:
    rank = tl.minimum(tl.maximum(rank, _LOWEST_RANK), _HIGHEST_RANK)
    # The two lowest binades hold subnormal products, so they allow fewer significands.
    step = tl.where(rank < _LOWEST_RANK + 4, 3, tl.where(rank < _LOWEST_RANK + 8, 1, (rank >> 1) & 1))
    return (rank + step) & ~step


@triton.jit
def _allowed_below(rank: tl.tensor) -> tl.tensor:
    rank = tl.maximum(rank - 1, _LOWEST_RANK)
    return rank & ~tl.where(rank < _LOWEST_RANK + 4, 3, tl.where(rank < _LOWEST_RANK + 8, 1, (rank >> 1) & 1))


@triton.jit
def _rank_reciprocal(rank: tl.tensor) -> tl.tensor:
    """FP32(1 / scale) without a division: the bits of 1, 1/1.25 or 1/1.5, less the exponent."""
    significand = tl.where((rank & 3) == 0, 0x3F800000, tl.where((rank & 3) == 1, 0x3F4CCCCD, 0x3F2AAAAB))
    return as_float(significand - (((rank >> 2) - 127) << 23))


@triton.jit
def _unclipped_rank(scaled: tl.tensor) -> tl.tensor:
    ideal = tl.max(tl.abs(scaled), 1) * ALMOST_ONE_SIXTH
    return _allowed_at_or_above((as_bits(ideal) + 0x1FFFFF) >> 21)


@triton.jit
def _squared_error(scaled: tl.tensor, rank: tl.tensor) -> tl.tensor:
    divided = scaled * _rank_reciprocal(rank)[:, None]
    misses = round_e2m1(divided) - divided
    scale = as_float(rank << 21)
    return pair_sum(misses * misses) * (scale * scale)


@triton.jit
def fp8_exact(scaled: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    unclipped = _unclipped_rank(scaled)
    below, above = _allowed_below(unclipped), _allowed_at_or_above(unclipped + 1)
    least, error = _squared_error(scaled, unclipped), _squared_error(scaled, below)
    rank = tl.where(error < least, below, unclipped)
    rank = tl.where(_squared_error(scaled, above) < tl.minimum(error, least), above, rank)
    return as_float(rank << 21), scaled * _rank_reciprocal(rank)[:, None]


@triton.jit
def _scale_at(place: tl.tensor, is_rank: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scale and its reciprocal, for an FP8-exact rank or an E4M3 byte."""
    if is_rank:
        scale, reciprocal = as_float(place << 21), _rank_reciprocal(place)
    else:
        scale = tl.where(
            place < 8, place.to(tl.float32) * (1.0 / 512), as_float((place + _E4M3_OFFSET) << 20)
        )
        reciprocal = _reciprocal(scale)
    return scale, reciprocal


@triton.jit
def _weighted_cost(
    scaled: tl.tensor, moments: tl.tensor, place: tl.tensor, is_rank: tl.constexpr
) -> tl.tensor:
    scale, reciprocal = _scale_at(place, is_rank)
    divided = scaled * reciprocal[:, None]
    misses = round_e2m1(divided) - divided
    return pair_sum(misses * misses * moments) * (scale * scale)


@triton.jit
def _calibrated(scaled: tl.tensor, moments: tl.tensor, is_rank: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if is_rank:
        best = _unclipped_rank(scaled)
    else:
        ideal = tl.max(tl.abs(scaled), 1) * ALMOST_ONE_SIXTH
        normal = ((as_bits(ideal) + 0xFFFFF) >> 20) - _E4M3_OFFSET
        best = tl.minimum(
            tl.maximum(tl.where(ideal < 1.0 / 64, tl.ceil(ideal * 512).to(tl.int32), normal), 1), 126
        )
    lower, higher, least = best, best, _weighted_cost(scaled, moments, best, is_rank)
    for _ in tl.static_range(_FP8_EXACT_BELOW if is_rank else _E4M3_BELOW):
        lower = _allowed_below(lower) if is_rank else tl.maximum(lower - 1, 1)
        cost = _weighted_cost(scaled, moments, lower, is_rank)
        best, least = tl.where(cost < least, lower, best), tl.where(cost < least, cost, least)
    for _ in tl.static_range(_FP8_EXACT_ABOVE if is_rank else _E4M3_ABOVE):
        higher = _allowed_at_or_above(higher + 1) if is_rank else tl.minimum(higher + 1, 126)
        cost = _weighted_cost(scaled, moments, higher, is_rank)
        best, least = tl.where(cost < least, higher, best), tl.where(cost < least, cost, least)
    scale, reciprocal = _scale_at(best, is_rank)
    return scale, scaled * reciprocal[:, None]


@triton.jit
def _choose_scales(
    x: tl.tensor, amax: tl.tensor, moments: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    encode = encode_scale(amax, form.peak)
    if moments is not None:
        scales, divided = _calibrated(x * encode, moments, form.rule == "fp8_exact")
    elif form.rule == "fp8_exact":
        scales, divided = fp8_exact(x * encode)
    else:
        block_amax = tl.max(tl.abs(x), 1)
        if form.rule == "nearest":
            scales = round_e4m3(block_amax * (encode * (1.0 / 6.0)), form.is_hopper)
        else:
            ideal = tl.div_rn(block_amax, tl.full(block_amax.shape, 6.0, tl.float32)) * encode
            to_six, to_four = round_e4m3(ideal, form.is_hopper), round_e4m3(ideal * 1.5, form.is_hopper)
            better = _decoding_error(x, to_four, amax, form) < _decoding_error(x, to_six, amax, form)
            scales = tl.where(better, to_four, to_six)
        divided = _divided(x, scales, encode)
    return scales, divided


@triton.jit
def e2m1_code(elements: tl.tensor, negative: tl.tensor) -> tl.tensor:
    size = tl.abs(elements)
    # Twice the code's value up to 2, then one a step, then one for two; 2^23 leaves it in the low bits.
    index = as_bits(tl.minimum(tl.minimum(size * 2, size + 2), size * 0.5 + 4) + 8388608.0) & 7
    return index | tl.where(negative, 8, 0)


@triton.jit
def _store_codes(
    elements: tl.tensor, negative: tl.tensor, codes: tl.tensor, valid: tl.tensor, changed: tl.tensor
) -> None:
    low, high = tl.split(tl.reshape(e2m1_code(elements, negative), [elements.shape[0], 8, 2]))
    packed = (low | (high << 4)).to(tl.uint8)
    if changed is not None:
        difference = tl.where(valid, tl.load(codes, valid) ^ packed, 0)
        count = tl.sum(((difference & 15) != 0).to(tl.int32) + (difference > 15).to(tl.int32))
        tl.atomic_add(changed, count.to(tl.int64), sem="relaxed")
    tl.store(codes, packed, valid)


@triton.jit
def store_blocks(
    x: tl.tensor,
    amax: tl.tensor,
    out: Pointers,
    origin: tl.tensor,
    first_block: tl.tensor,
    length: tl.tensor,
    changed: tl.tensor,
    form: tl.constexpr,
    moments: tl.tensor = None,
) -> None:
    """Quantize FP32 blocks `x` and store them in a run of `length` elements that starts at `origin`."""
    blocks = first_block + tl.arange(0, x.shape[0])
    offsets = blocks[:, None] * form.block + tl.arange(0, form.block)[None, :]
    in_range = blocks * form.block < length
    if form.rule == "bf16":
        values = x
    elif form.rule == "fp8":
        values = x * encode_scale(amax, form.peak)
        if not form.is_hopper:
            values = round_e4m3(values, False)
            if out.codes is not None:
                tl.store(out.codes + origin + offsets, narrow_e4m3(values, out.codes), in_range[:, None])
    elif form.rule == "mxfp8":
        exponent = covering_exponent(tl.max(magnitude_bits(x), 1))
        codes = round_e4m3(x * e8m0_value((254 - exponent) & 255)[:, None], form.is_hopper)
        values = codes * e8m0_value(exponent)[:, None]
        if out.codes is not None:
            tl.store(out.codes + origin + offsets, narrow_e4m3(codes, out.codes), in_range[:, None])
            tl.store(out.block_scales + origin // 32 + blocks, exponent.to(tl.uint8), in_range)
    else:
        scales, divided = _choose_scales(x, amax, moments, form)
        elements = round_e2m1(divided)
        values = elements * scales[:, None]
        if out.codes is not None:
            pairs = out.codes + origin // 2 + blocks[:, None] * 8 + tl.arange(0, 8)[None, :]
            _store_codes(elements, divided < 0, pairs, in_range[:, None], changed)
            tl.store(
                out.block_scales + origin // 16 + blocks, narrow_e4m3(scales, out.block_scales), in_range
            )
    if out.expanded is not None:
        tl.store(out.expanded + origin + offsets, values.to(out.expanded.dtype.element_ty), offsets < length)
