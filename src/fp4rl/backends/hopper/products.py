"""Which kernel runs a product: ours, or the library's where that is faster and, if need be, bit-equal."""

import functools
import math

import torch
from torch import Tensor

from fp4rl.backends.hopper.expert_gradients import expert_gradients
from fp4rl.backends.hopper.gemm import gemm
from fp4rl.backends.hopper.packed_gemm import can_multiply, packed_gemm
from fp4rl.backends.hopper.quantizers import expanded
from fp4rl.backends.hopper.tiling import SHORT_ROWS, shallow_tiling
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats.elements import E4M3

ROW_MULTIPLE = 128
_CHECKED_ROWS = 1024
_OUR_ROWS = 128
"""Up to here our kernel is faster than the library's in BF16 too, except for a vocabulary's width."""
_VOCABULARY_COLUMNS = 32768
_PACKED_ROWS = 64
_WIDE_COLUMNS = 16384

_LIBRARY_AGREES: dict[tuple[object, ...], bool] = {}


def _is_plain_bf16(left: Quantized, right: Quantized) -> bool:
    return left.scale is None and right.scale is None


def _suits_fp8_library(left: Quantized, right: Quantized) -> bool:
    a, b = left.expanded, right.expanded
    one_weight_scale = right.scale is None or len(right.scale) == 1
    return a.dtype == b.dtype == E4M3 and one_weight_scale and len(b) % 16 == 0 and len(a) > SHORT_ROWS


@functools.cache
def _ones(columns: int, device: torch.device) -> Tensor:
    return torch.ones(1, columns, dtype=torch.float32, device=device)


def _library_product(left: Quantized, right: Quantized) -> Tensor:
    a, b = left.expanded, right.expanded
    if left.scale is None:
        return torch.mm(a, b.T)
    # One factor for each row and none for columns: the library's order of applying them cannot matter.
    factors = left.scale if right.scale is None else left.scale * right.scale
    factors = factors.view(-1, 1) if factors.shape[0] > 1 else factors.repeat(a.shape[0], 1)
    return torch._scaled_mm(a, b.t(), factors, _ones(b.shape[0], a.device), None, None, torch.bfloat16, True)


def _library_agrees(left: Quantized, right: Quantized) -> bool:
    """A library picks its kernel by shape and version, so each shape is compared with ours before use."""
    a, b = left.expanded, right.expanded
    key = (a.shape, b.shape, a.dtype, a.device)
    is_recurring = len(a) % (ROW_MULTIPLE if len(a) > SHORT_ROWS else 64) == 0 and len(a) > 0
    if key not in _LIBRARY_AGREES and is_recurring and not torch.cuda.is_current_stream_capturing():
        generator = torch.Generator(a.device).manual_seed(0)
        noise = torch.empty_like(a, dtype=torch.bfloat16).normal_(generator=generator).to(a.dtype)
        scale = (
            None
            if left.scale is None
            else a.new_empty(len(a), dtype=torch.float32).uniform_(generator=generator)
        )
        theirs = _library_product(Quantized(noise, scale), right)
        # Zeros would agree in any order of summation, and NaN in none: such a weight decides nothing.
        if not 0 < theirs[0].float().norm() < math.inf:
            return False
        _LIBRARY_AGREES[key] = all(
            torch.equal(
                theirs[rows],
                gemm(Quantized(noise[rows], None if scale is None else scale[rows]), right, theirs.dtype),
            )
            for rows in (slice(start, start + _CHECKED_ROWS) for start in range(0, len(a), _CHECKED_ROWS))
        )
    return _LIBRARY_AGREES.get(key, False)


def _has_library_product(left: Quantized, right: Quantized, dtype: torch.dtype) -> bool:
    usable = _is_plain_bf16(left, right) or _suits_fp8_library(left, right)
    return usable and dtype == torch.bfloat16 and left.expanded.is_cuda


def _packed_is_faster(rows: int, weight: Quantized, dispatch: Dispatch | None) -> bool:
    """Decoding weights costs arithmetic, which pays only where every multiprocessor has a share of it."""
    if dispatch is not None:
        return 4 * rows <= _PACKED_ROWS * len(dispatch.counts) * (1 if weight.is_expanded else 4)
    if not weight.is_expanded:
        return rows <= _PACKED_ROWS
    return rows <= 16 and weight.expanded.dtype == E4M3 and len(weight.expanded) >= _WIDE_COLUMNS


def matmul(
    x: Quantized,
    weight: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None,
    dispatch: Dispatch | None,
    exact: bool,
) -> Tensor:
    rows = len(x.expanded if dispatch is None or dispatch.sources is None else dispatch.sources)
    if not weight.is_expanded and weight.expanded.dtype == torch.bfloat16:
        x = x._replace(values=x.expanded.bfloat16())
    if _packed_is_faster(rows, weight, dispatch) and can_multiply(x, weight, dtype):
        return packed_gemm(x, weight, bias, dispatch)
    weight = expanded(weight)
    library_is_faster = rows > (32 if len(weight.expanded) >= _VOCABULARY_COLUMNS else _OUR_ROWS)
    if dispatch is None and bias is None and library_is_faster and _has_library_product(x, weight, dtype):
        x = x._replace(values=x.expanded.contiguous())
        if not exact or _library_agrees(x, weight):
            return _library_product(x, weight)
    return gemm(x, weight, dtype, bias, dispatch)


def add_product(out: Tensor, x: Quantized, weight: Quantized, dispatch: Dispatch | None) -> None:
    experts = 0 if dispatch is None else len(dispatch.counts)
    gemm(x, weight, out.dtype, None, dispatch, out, shallow_tiling(len(out), x.expanded.shape[1], experts))


def input_gradient(
    gradient: Quantized, weight: Quantized, dtype: torch.dtype, counts: Tensor | None
) -> Tensor:
    if counts is None and _has_library_product(gradient, weight, dtype):
        return _library_product(gradient, weight)
    return gemm(gradient, weight, dtype, dispatch=None if counts is None else Dispatch(counts))


def weight_gradient(gradient: Quantized, x: Quantized, counts: Tensor | None, into: Tensor | None) -> Tensor:
    if counts is not None:
        return expert_gradients(gradient, x, counts, into)
    a, b = gradient.expanded, x.expanded
    if not a.shape[1]:
        return a.new_zeros(len(a), len(b), dtype=torch.float32) if into is None else into
    if not (_is_plain_bf16(gradient, x) and a.is_cuda):
        return gemm(gradient, x, torch.float32, into=into)
    if into is None:
        return torch.mm(a, b.T, out_dtype=torch.float32)
    return torch.addmm(into, a, b.T, out_dtype=torch.float32, out=into)
