"""SwiGLU for a few very wide rows. One program a row would idle most of the card, so each takes a span of one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.encoding import Pointers, encoding, store_blocks
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import (
    STABLE,
    as_float,
    await_inputs,
    cdiv,
    magnitude_bits,
    power_of_two,
)
from fp4rl.backends.kernels.rows import block_columns, swiglu_piece
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.records import Gating, Quantized
from fp4rl.recipes import Operand

# From timings on an H100.
_MOST_ROWS, _LEAST_WIDTH = 32, 8192
_SPAN, _WARPS = 2048, 8


def is_wide(rows: int, width: int) -> bool:
    return 0 < rows <= _MOST_ROWS and width >= _LEAST_WIDTH


@Launcher
@triton.jit
def _swiglu_span_kernel(
    gate_up: tl.tensor,
    out: Pointers,
    original: tl.tensor,
    maxima: tl.tensor,
    finds_maxima: tl.constexpr,
    gating: tl.constexpr,
    width: tl.constexpr,
    span: tl.constexpr,
    places: tl.constexpr,
    form: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    row, place = tl.program_id(0), tl.program_id(1)
    columns = place * span + block_columns(0, span, form.block)
    piece = swiglu_piece(gate_up + row * (2 * width), columns, width, gating)
    if finds_maxima:
        tl.store(maxima + row * places + place, tl.max(magnitude_bits(piece)))
    else:
        if original is not None:
            tl.store(original + row * width + columns, piece, columns < width)
        amax = 0.0
        if maxima is not None:
            spans = tl.arange(0, places)
            amax = as_float(tl.max(tl.load(maxima + row * places + spans, spans * span < width, 0)))
            tl.store(out.amax + row, amax, place == 0)
        if out.scale is not None:
            tl.store(out.scale + row, amax * (1.0 / form.peak), place == 0)
        if out.expanded is not None or out.codes is not None:
            store_blocks(piece, amax, out, row * width, place * (span // form.block), width, None, form)


def swiglu_spans(
    gate_up: Tensor, out: Quantized, original: Tensor | None, operand: Operand, gating: Gating, target: Target
) -> None:
    """A row's scale needs the maximum of all its spans, so a first pass finds only those."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    spans = cdiv(width, _SPAN)
    places = power_of_two(spans)
    maxima = None if out.amax is None else gate_up.new_empty(rows, places, dtype=torch.int32)
    tensors = (gate_up, Pointers.of(out, target), original, maxima)
    constants = (gating, width, _SPAN, places, encoding(operand, target), target)
    for finds_maxima in (False,) if maxima is None else (True, False):
        _swiglu_span_kernel[(rows, spans)](
            *tensors, finds_maxima, *constants, num_warps=_WARPS, **STABLE, **target.options(True)
        )
