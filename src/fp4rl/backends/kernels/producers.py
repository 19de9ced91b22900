"""Norms and SwiGLU fused with quantization, and their gradients."""

from collections.abc import Callable
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.encoding import allocate, has_kernel
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import cdiv, offset_gains, power_of_two
from fp4rl.backends.kernels.quantizers import quantize
from fp4rl.backends.kernels.rows import GELU_CUBIC, GELU_LINEAR, gate_sigmoid, norm_rows, swiglu_rows
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.wide_swiglu import is_wide, swiglu_spans
from fp4rl.backends.records import Gating, Norm, Quantized
from fp4rl.recipes import BF16, Operand

Extra = TypeVar("Extra")

_NORM_PROGRAMS = 528
_SWIGLU_SPAN = 1024


def _produce(
    launch: Callable[[Quantized, Tensor | None, Operand], Extra],
    like: Tensor,
    width: int,
    operand: Operand,
    pack: bool,
    keep: bool,
    target: Target,
) -> tuple[Quantized, Tensor | None, Extra]:
    rows = len(like)
    if has_kernel(operand) and operand.rows_are_independent:
        out = allocate((rows, width), operand, pack, like.device, target)
        if keep and operand.format == "bf16" and like.dtype == torch.bfloat16:
            return out, out.values, launch(out, None, operand)
        original = like.new_empty(rows, width) if keep else None
        return out, original, launch(out, original, operand)
    # A scale over the whole tensor needs a second pass, which starts from the first one's row maxima.
    original, row_amax = like.new_empty(rows, width), like.new_empty(rows, dtype=torch.float32)
    extra = launch(Quantized(None, amax=row_amax), original, BF16)
    amax = row_amax if operand.outer == "row" else row_amax.amax(0, keepdim=True) if rows else None
    return quantize(original, operand, pack=pack, amax=amax, target=target), original if keep else None, extra


def norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    operand: Operand,
    pack: bool,
    keep: bool,
    target: Target = HOPPER,
) -> tuple[Quantized, Tensor, Tensor | None]:
    def launch(out: Quantized, original: Tensor | None, operand: Operand) -> Tensor:
        added = None if residual is None else residual.contiguous()
        return norm_rows(x.contiguous(), added, norm, out, original, operand, target)

    out, original, stream = _produce(launch, x, x.shape[1], operand, pack, keep, target)
    return out, stream, original


def swiglu(
    gate_up: Tensor,
    operand: Operand,
    pack: bool,
    keep: bool,
    gating: Gating = "silu",
    target: Target = HOPPER,
) -> tuple[Quantized, Tensor | None]:
    width = gate_up.shape[1] // 2

    def launch(out: Quantized, original: Tensor | None, operand: Operand) -> None:
        kernel = swiglu_spans if is_wide(len(gate_up), width) else swiglu_rows
        kernel(gate_up.contiguous(), out, original, operand, gating, target)

    return _produce(launch, gate_up, width, operand, pack, keep, target)[:2]


@Launcher
@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    gradient: tl.tensor,
    stream_gradient: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    gain_partials: tl.tensor,
    rows: tl.tensor,
    centered: tl.constexpr,
    gain_offset: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded)
    valid = columns < width
    gains = tl.load(gain + columns, valid, 0.0).to(stream.dtype.element_ty).to(tl.float32)
    gains = offset_gains(gains, gain_offset)
    gain_total = tl.zeros([padded], tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        offsets = tl.cast(row, tl.int64) * width + columns
        x = tl.load(stream + offsets, valid, 0.0).to(tl.float32)
        incoming = tl.load(gradient + offsets, valid, 0.0).to(tl.float32)
        if centered:
            x = tl.where(valid, x - tl.sum(x) / width, 0.0)
        factor = tl.rsqrt(tl.sum(x * x) / width + eps)
        unit = x * factor
        gain_total += incoming * unit
        incoming *= gains
        total = (incoming - unit * (tl.sum(incoming * unit) / width)) * factor
        if centered:
            total -= tl.sum(total) / width
        if stream_gradient is not None:
            total += tl.load(stream_gradient + offsets, valid, 0.0).to(tl.float32)
        tl.store(out + offsets, total, valid)
    tl.store(gain_partials + tl.program_id(0) * width + columns, gain_total, valid)


def norm_backward(
    gradient: Tensor, stream_gradient: Tensor | None, stream: Tensor, norm: Norm
) -> tuple[Tensor, Tensor]:
    rows, width = stream.shape
    padded = power_of_two(width)
    out = stream.new_empty(rows, width)
    partials = stream.new_empty(
        min(rows, _NORM_PROGRAMS * max(2048 // padded, 1)), width, dtype=torch.float32
    )
    added = None if stream_gradient is None else stream_gradient.contiguous()
    inputs = (gradient.contiguous(), added, stream.contiguous(), norm.gain, norm.eps)
    _norm_backward_kernel[(len(partials),)](
        *inputs,
        out,
        partials,
        rows,
        norm.centered,
        norm.gain_offset,
        width,
        padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    return out, partials.sum(0)


@Launcher
@triton.jit
def _swiglu_backward_kernel(
    gradient: tl.tensor,
    gate_up: tl.tensor,
    out: tl.tensor,
    gating: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
) -> None:
    spans: tl.constexpr = (width + span - 1) // span
    row = (tl.program_id(0) // spans).to(tl.int64)
    columns = tl.program_id(0) % spans * span + tl.arange(0, span)
    valid = columns < width
    offsets = row * (2 * width) + columns
    gate = tl.load(gate_up + offsets, valid).to(tl.float32)
    up = tl.load(gate_up + offsets + width, valid).to(tl.float32)
    sigmoid = gate_sigmoid(gate, gating)
    gated = tl.load(gradient + row * width + columns, valid).to(tl.float32) * sigmoid
    if gating == "sigmoid":
        tl.store(out + offsets, gated * up * (1 - sigmoid), valid)
        tl.store(out + offsets + width, gated, valid)
    else:
        slope = gate
        if gating == "gelu":
            slope = gate * (GELU_LINEAR + 3 * GELU_CUBIC * gate * gate)
        tl.store(out + offsets, gated * up * (1 + slope * (1 - sigmoid)), valid)
        tl.store(out + offsets + width, gated * gate, valid)


def swiglu_backward(gradient: Tensor, gate_up: Tensor, gating: Gating = "silu") -> Tensor:
    rows, width = gradient.shape
    out = gate_up.new_empty(gate_up.shape)
    grid = (rows * cdiv(width, _SWIGLU_SPAN),)
    _swiglu_backward_kernel[grid](
        gradient.contiguous(), gate_up.contiguous(), out, gating, width, _SWIGLU_SPAN
    )
    return out
