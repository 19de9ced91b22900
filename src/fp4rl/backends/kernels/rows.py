"""Kernels that hold one row in registers: produce it, find its maximum and quantize it in a single pass.

A row is held as two power-of-two pieces, so that a width such as 2,560 or 9,728 idles few lanes.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import records
from fp4rl.backends.kernels.encoding import Pointers, encoding, store_blocks
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import (
    STABLE,
    as_float,
    await_inputs,
    magnitude_bits,
    offset_gains,
    pair_total,
    power_of_two,
)
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import Gating, Norm, Quantized
from fp4rl.recipes import Operand

MAX_ROW_WIDTH = 32768
ELEMENTS_PER_WARP = (512, 1024)
"""For most formats, and for NVFP4."""
_FEW_ROWS, _SPREAD_ELEMENTS_PER_WARP = 512, 256
_UNCROWDED_ROWS = 32
GELU_LINEAR = tl.constexpr(records.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(records.GELU_CUBIC)


class RowShape(NamedTuple):
    width: int
    head: int
    tail: int
    """0 if the head covers the row."""


def _launch_options(rows: int, width: int, operand: Operand, target: Target) -> dict[str, Any]:
    """Few rows cannot fill the card, so each is spread over more warps."""
    is_nvfp4 = operand.format == "nvfp4"
    elements_per_warp = ELEMENTS_PER_WARP[is_nvfp4] if rows > _FEW_ROWS else _SPREAD_ELEMENTS_PER_WARP
    # Programs that start early crowd onto the first free multiprocessors, and NVFP4's have too much to do for that.
    return _options(width, operand, elements_per_warp, not is_nvfp4 or rows <= _UNCROWDED_ROWS, target)


@functools.cache
def _options(
    width: int, operand: Operand, elements_per_warp: int, overlapped: bool, target: Target
) -> dict[str, Any]:
    form = encoding(operand, target)
    head = max(1 << (width.bit_length() - 1), form.block)
    tail = max(power_of_two(width - head), form.block) if width > head else 0
    warps = min(max(head // elements_per_warp, 1), 32)
    constants = {"shape": RowShape(width, head, tail), "form": form, "target": target}
    return constants | STABLE | target.options(overlapped) | {"num_warps": warps}


@triton.jit
def block_columns(start: tl.constexpr, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, size // block)[:, None] * block + tl.arange(0, block)[None, :]


@triton.jit
def _load(row: tl.tensor, columns: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, columns < width, 0.0).to(tl.float32)


@triton.jit
def _rounded(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _store_row(
    head: tl.tensor,
    tail: tl.tensor,
    out: Pointers,
    original: tl.tensor,
    shape: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """`out.amax` may be given without `out.expanded`, for a second kernel that needs the tensor's maximum."""
    row = tl.program_id(0).to(tl.int64)
    origin = row * shape.width
    if original is not None:
        columns = block_columns(0, shape.head, form.block)
        tl.store(original + origin + columns, head, columns < shape.width)
        if shape.tail > 0:
            tail_columns = block_columns(shape.head, shape.tail, form.block)
            tl.store(original + origin + tail_columns, tail, tail_columns < shape.width)
    amax = 0.0
    if out.amax is not None:
        bits = tl.max(magnitude_bits(head))
        if shape.tail > 0:
            bits = tl.maximum(bits, tl.max(magnitude_bits(tail)))
        amax = as_float(bits)
        tl.store(out.amax + row, amax)
    if out.scale is not None:
        tl.store(out.scale + row, amax * (1.0 / form.peak))
    if out.expanded is not None or out.codes is not None:
        store_blocks(head, amax, out, origin, 0, shape.width, None, form)
        if shape.tail > 0:
            store_blocks(tail, amax, out, origin, shape.head // form.block, shape.width, None, form)


@Launcher
@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor, out: Pointers, shape: tl.constexpr, form: tl.constexpr, target: tl.constexpr
) -> None:
    await_inputs(target)
    row = x + tl.program_id(0).to(tl.int64) * shape.width
    head = _load(row, block_columns(0, shape.head, form.block), shape.width)
    tail = head
    if shape.tail > 0:
        tail = _load(row, block_columns(shape.head, shape.tail, form.block), shape.width)
    _store_row(head, tail, out, None, shape, form)


@triton.jit
def gate_sigmoid(gate: tl.tensor, gating: tl.constexpr) -> tl.tensor:
    if gating == "gelu":
        gate *= GELU_LINEAR + GELU_CUBIC * gate * gate
    return tl.sigmoid(gate)


@triton.jit
def swiglu_piece(row: tl.tensor, columns: tl.tensor, width: tl.constexpr, gating: tl.constexpr) -> tl.tensor:
    gate = _load(row, columns, width)
    factor = gate_sigmoid(gate, gating)
    if gating != "sigmoid":
        factor = gate * factor
    return _rounded(factor * _load(row + width, columns, width), row)


@Launcher
@triton.jit
def _swiglu_kernel(
    gate_up: tl.tensor,
    out: Pointers,
    original: tl.tensor,
    gating: tl.constexpr,
    shape: tl.constexpr,
    form: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    row = gate_up + tl.program_id(0).to(tl.int64) * (2 * shape.width)
    head = swiglu_piece(row, block_columns(0, shape.head, form.block), shape.width, gating)
    tail = head
    if shape.tail > 0:
        tail = swiglu_piece(row, block_columns(shape.head, shape.tail, form.block), shape.width, gating)
    _store_row(head, tail, out, original, shape, form)


@triton.jit
def _stream_piece(
    x: tl.tensor, residual: tl.tensor, stream: tl.tensor, columns: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    origin = tl.program_id(0).to(tl.int64) * width
    piece = _load(x + origin, columns, width)
    if residual is not None:
        piece = _rounded(piece + _load(residual + origin, columns, width), x)
        tl.store(stream + origin + columns, piece, columns < width)
    return piece


@triton.jit
def _affine_piece(
    unit: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    like: tl.tensor,
    columns: tl.tensor,
    width: tl.constexpr,
    gain_offset: tl.constexpr,
) -> tl.tensor:
    piece = unit * offset_gains(_rounded(_load(gain, columns, width), like), gain_offset)
    if bias is not None:
        piece += _rounded(_load(bias, columns, width), like)
    return _rounded(piece, like)


@triton.jit
def _row_mean(head: tl.tensor, tail: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    total = pair_total(head)
    if shape.tail > 0:
        total += pair_total(tail)
    return total * (1.0 / shape.width)


@Launcher
@triton.jit
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: Pointers,
    original: tl.tensor,
    centered: tl.constexpr,
    gain_offset: tl.constexpr,
    shape: tl.constexpr,
    form: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    head_columns = block_columns(0, shape.head, form.block)
    head = _stream_piece(x, residual, stream, head_columns, shape.width)
    tail_columns, tail = head_columns, head
    if shape.tail > 0:
        tail_columns = block_columns(shape.head, shape.tail, form.block)
        tail = _stream_piece(x, residual, stream, tail_columns, shape.width)
    if centered:
        mean = _row_mean(head, tail, shape)
        head = tl.where(head_columns < shape.width, head - mean, 0.0)
        tail = tl.where(tail_columns < shape.width, tail - mean, 0.0)
    factor = tl.rsqrt(_row_mean(head * head, tail * tail, shape) + eps)
    head = _affine_piece(head * factor, gain, bias, x, head_columns, shape.width, gain_offset)
    tail = _affine_piece(tail * factor, gain, bias, x, tail_columns, shape.width, gain_offset)
    _store_row(head, tail, out, original, shape, form)


def quantize_rows(x: Tensor, out: Quantized, operand: Operand, target: Target = HOPPER) -> None:
    rows = x.numel() // x.shape[-1]
    options = _launch_options(rows, x.shape[-1], operand, target)
    _quantize_rows_kernel[(rows,)](x, Pointers.of(out, target), **options)


def swiglu_rows(
    gate_up: Tensor, out: Quantized, original: Tensor | None, operand: Operand, gating: Gating, target: Target
) -> None:
    options = _launch_options(len(gate_up), gate_up.shape[1] // 2, operand, target)
    _swiglu_kernel[(len(gate_up),)](gate_up, Pointers.of(out, target), original, gating, **options)


def norm_rows(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    out: Quantized,
    original: Tensor | None,
    operand: Operand,
    target: Target = HOPPER,
) -> Tensor:
    """Returns x + residual."""
    stream = x if residual is None else torch.empty_like(x)
    gain, bias, eps, centered, gain_offset = norm
    options = _launch_options(len(x), x.shape[1], operand, target)
    _norm_kernel[(len(x),)](
        x,
        residual,
        stream,
        gain,
        bias,
        eps,
        Pointers.of(out, target),
        original,
        centered,
        gain_offset,
        **options,
    )
    return stream
