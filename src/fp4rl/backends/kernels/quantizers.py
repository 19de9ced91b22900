"""Quantizing whole tensors, and decoding them again."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.encoding import Pointers, allocate, encoding, has_kernel, store_blocks
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, cdiv, e8m0_value, magnitude_bits, power_of_two, widen
from fp4rl.backends.kernels.rows import MAX_ROW_WIDTH, quantize_rows
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.unpacking import expand
from fp4rl.backends.records import Quantized
from fp4rl.backends.reference import quantizers as reference
from fp4rl.recipes import Operand

_AMAX_SPAN = 16384
_SPAN = 2048


class _Moments(NamedTuple):
    """Input moments [experts or 1, width]. Each row of them serves `matrices` of the kernel's matrices."""

    table: tl.tensor
    width: tl.tensor
    matrices: tl.tensor


@triton.jit
def _own_span(length: tl.tensor, span: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    spans = tl.cdiv(length, span).to(tl.int32)
    return (tl.program_id(0) // spans).to(tl.int64), (tl.program_id(0) % spans).to(tl.int64) * span


@Launcher
@triton.jit
def _amax_kernel(x: tl.tensor, amax_bits: tl.tensor, length: tl.tensor, span: tl.constexpr) -> None:
    matrix, start = _own_span(length, span)
    offsets = tl.arange(0, span)
    piece = tl.load(x + matrix * length + start + offsets, offsets < length - start, 0.0).to(tl.float32)
    tl.atomic_max(amax_bits + matrix, tl.max(magnitude_bits(piece)), sem="relaxed")


@Launcher
@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    out: Pointers,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    changed: tl.tensor,
    moments: _Moments,
    length: tl.tensor,
    span: tl.constexpr,
    form: tl.constexpr,
) -> None:
    matrix, start = _own_span(length, span)
    # Spelled so that the compiler sees whole blocks, and keeps its accesses wide.
    origin = matrix * (length // form.block) * form.block + start
    remaining = tl.minimum(length - start, span).to(tl.int32) // form.block * form.block
    offsets = tl.arange(0, span // form.block)[:, None] * form.block + tl.arange(0, form.block)[None, :]
    blocks = tl.load(x + origin + offsets, offsets < remaining, 0.0).to(tl.float32)
    amax = 0.0
    if out.amax is not None:
        amax = tl.load(maxima + matrix * maxima_stride)
        tl.store(out.amax + matrix, amax, start == 0)
        tl.store(out.scale + matrix, amax * (1.0 / form.peak), start == 0)
    weights = None
    if moments is not None:
        across = moments.width // 16
        places = (((start // 16) % across).to(tl.int32) + tl.arange(0, span // 16)) % across
        row = moments.table + matrix // moments.matrices * across * 16
        weights = tl.load(row + places[:, None] * 16 + tl.arange(0, 16)[None, :])
    store_blocks(blocks, amax, out, origin, 0, remaining, changed, form, weights)


@Launcher
@triton.jit
def _dequantize_kernel(
    source: Pointers, out: tl.tensor, length: tl.tensor, per_scale: tl.tensor, span: tl.constexpr
) -> None:
    runs = tl.program_id(0).to(tl.int64) * (span // 16) + tl.arange(0, span // 16)
    valid = runs * 16 < length
    offsets = runs[:, None] * 16 + tl.arange(0, 16)[None, :]
    if source.expanded is not None:
        values = widen(tl.load(source.expanded + offsets, valid[:, None]))
    elif source.codes.dtype.element_ty == tl.uint8:
        pairs = tl.load(source.codes + runs[:, None] * 8 + tl.arange(0, 8)[None, :], valid[:, None]).to(
            tl.int32
        )
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), [span // 16, 16])
        # In these bits an E2M1 code is an FP16 number 2^14 times too small.
        tiny = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        scales = widen(tl.load(source.block_scales + runs, valid)) * 16384.0
        values = tiny.to(tl.float32) * scales[:, None]
    elif source.block_scales is None:
        values = widen(tl.load(source.codes + offsets, valid[:, None]))
    else:
        scales = e8m0_value(tl.load(source.block_scales + runs // 2, valid).to(tl.int32))
        values = widen(tl.load(source.codes + offsets, valid[:, None])) * scales[:, None]
    if source.scale is not None:
        values *= tl.load(source.scale + runs.to(tl.int32) // per_scale, valid)[:, None]
    tl.store(out + offsets, values.to(out.dtype.element_ty), valid[:, None])


def _quantize_in_pytorch(
    x: Tensor,
    operand: Operand,
    pack: bool,
    seed: int | None,
    amax: Tensor | None,
    moments: Tensor | None,
    target: Target,
) -> Quantized:
    pack = pack and operand.format != "fp8"
    result = reference.quantize(x, operand, pack=pack, seed=seed, amax=amax, moments=moments)
    return result._replace(values=result.expanded.to(target.values_dtype(operand)).contiguous())


def quantize(
    x: Tensor,
    operand: Operand,
    *,
    pack: bool = False,
    seed: int | None = None,
    amax: Tensor | None = None,
    out: Quantized | None = None,
    changed: Tensor | None = None,
    moments: Tensor | None = None,
    target: Target = HOPPER,
) -> Quantized:
    if operand.format == "bf16":
        return (
            Quantized(x.bfloat16()) if out is None else reference.overwrite(out, Quantized(x), operand, None)
        )
    if not has_kernel(operand) or x.numel() == 0:
        result = _quantize_in_pytorch(
            x, operand, pack or reference.is_packed(out), seed, amax, moments, target
        )
        return result if out is None else reference.overwrite(out, result, operand, changed)
    x = x.contiguous()
    out = allocate(x.shape, operand, pack, x.device, target) if out is None else out
    by_row = operand.has_outer_scale and operand.outer == "row"
    is_weight = changed is not None or moments is not None
    if by_row and (x.shape[-1] > MAX_ROW_WIDTH or is_weight or amax is not None):
        # Each row as a matrix of its own: the per-tensor kernels then serve any width.
        _quantize_matrices(x.view(-1, x.shape[-1]), out, operand, amax, changed, moments, target)
    elif by_row:
        quantize_rows(x, out, operand, target)
    else:
        _quantize_matrices(
            x.view(-1, x.shape[-2] * x.shape[-1]), out, operand, amax, changed, moments, target
        )
    return out


def _quantize_matrices(
    flat: Tensor,
    out: Quantized,
    operand: Operand,
    amax: Tensor | None,
    changed: Tensor | None,
    moments: Tensor | None,
    target: Target,
) -> None:
    matrices, length = flat.shape
    maxima = out.amax
    if out.amax is not None and amax is not None:
        # Read where they lie: with static scales, a copy would be one more launch for each projection.
        maxima = amax.to(out.amax).expand_as(out.amax).reshape(-1)
    elif out.amax is not None:
        bits = out.amax.zero_().view(torch.int32)
        span = min(power_of_two(length), _AMAX_SPAN)
        _amax_kernel[(cdiv(length, span) * matrices,)](
            flat, bits, length, span, num_warps=max(span // 2048, 1)
        )
    span = min(power_of_two(length), _SPAN)
    grid, warps = (cdiv(length, span) * matrices,), max(span // 512, 1)
    weights = None
    if moments is not None and operand.format == "nvfp4":
        table = moments.contiguous().view(-1, moments.shape[-1])
        weights = _Moments(table, table.shape[1], matrices // len(table))
    stride = 0 if maxima is None else maxima.view(-1).stride(0)
    arguments = (flat, Pointers.of(out, target), maxima, stride, changed, weights, length, span)
    _quantize_kernel[grid](
        *arguments, encoding(operand, target), num_warps=warps, **STABLE, **target.options()
    )


def _decode(quantized: Quantized, dtype: torch.dtype, target: Target) -> Tensor:
    stored = quantized.values if quantized.is_expanded else quantized.codes
    assert stored is not None
    out = stored.new_empty(
        *stored.shape[:-1], stored.shape[-1] * (2 if stored.dtype == torch.uint8 else 1), dtype=dtype
    )
    if size := out.numel():
        runs_per_scale = size // 16 // (1 if quantized.scale is None else quantized.scale.numel())
        source = Pointers.of(quantized, target)
        _dequantize_kernel[(cdiv(size, _SPAN),)](source, out, size, runs_per_scale, _SPAN, **target.options())
    return out


def dequantize(quantized: Quantized, target: Target = HOPPER) -> Tensor:
    is_plain = (
        quantized.is_expanded and quantized.scale is None and quantized.expanded.dtype == torch.bfloat16
    )
    return quantized.expanded if is_plain else _decode(quantized, torch.bfloat16, target)


def expanded(quantized: Quantized, target: Target = HOPPER) -> Quantized:
    """With its values, which are made afresh for an operand that is held packed only."""
    if quantized.is_expanded:
        return quantized
    dtype = torch.bfloat16 if quantized.values is None else quantized.values.dtype
    if quantized.has_nvfp4_codes:
        return quantized._replace(values=expand(quantized, dtype, target))
    return quantized._replace(values=_decode(quantized._replace(scale=None), dtype, target))
