"""Which kernel runs a product: ours, or the library's where that is faster and, if need be, bit-equal."""

import functools
import math

import torch
from torch import Tensor

from fp4rl.backends.kernels.expert_gradients import expert_gradients
from fp4rl.backends.kernels.gemm import gemm
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.tiling import DECODING_ROWS, SHORT_ROWS, choose_tiling, shallow_tiling
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats.elements import E4M3

ROW_MULTIPLE = 128
_CHECKED_ROWS = 1024
_OUR_ROWS = 128
"""Up to here our kernel is faster than the library's in BF16 too, except for a vocabulary's width."""
_VOCABULARY_COLUMNS = 32768

_LIBRARY_AGREES: dict[tuple[object, ...], bool] = {}


def _is_plain_bf16(left: Quantized, right: Quantized) -> bool:
    return left.scale is None and right.scale is None


def _suits_fp8_library(left: Quantized, right: Quantized) -> bool:
    a, b = left.expanded, right.expanded
    one_weight_scale = right.scale is None or len(right.scale) == 1
    return a.dtype == b.dtype == E4M3 and one_weight_scale and len(b) % 16 == 0 and len(a) > DECODING_ROWS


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


def _library_agrees(left: Quantized, right: Quantized, target: Target) -> bool:
    """A library picks its kernel by shape and version, so each shape is compared with ours before use."""
    a, b = left.expanded, right.expanded
    key = (a.shape, b.shape, a.dtype, a.device, target)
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
                gemm(
                    Quantized(noise[rows], None if scale is None else scale[rows]),
                    right,
                    theirs.dtype,
                    target=target,
                ),
            )
            for rows in (slice(start, start + _CHECKED_ROWS) for start in range(0, len(a), _CHECKED_ROWS))
        )
    return _LIBRARY_AGREES.get(key, False)


def _has_library_product(left: Quantized, right: Quantized, dtype: torch.dtype) -> bool:
    usable = _is_plain_bf16(left, right) or _suits_fp8_library(left, right)
    return usable and dtype == torch.bfloat16 and left.expanded.is_cuda


def sorted_rows(x: Quantized, dispatch: Dispatch | None) -> int:
    return len(x.expanded if dispatch is None or dispatch.sources is None else dispatch.sources)


def _library_is_faster(rows: int, columns: int) -> bool:
    return rows > (32 if columns >= _VOCABULARY_COLUMNS else _OUR_ROWS)


def expanded_matmul(
    x: Quantized,
    weight: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None,
    dispatch: Dispatch | None,
    exact: bool,
    target: Target,
) -> Tensor:
    library_is_faster = _library_is_faster(len(x.expanded), len(weight.expanded))
    if dispatch is None and bias is None and library_is_faster and _has_library_product(x, weight, dtype):
        x = x._replace(values=x.expanded.contiguous())
        if not exact or _library_agrees(x, weight, target):
            return _library_product(x, weight)
    return gemm(x, weight, dtype, bias, dispatch, target=target)


def is_always_ours(rows: int, weight: Quantized) -> bool:
    """Whether expanded_matmul() never leaves this dense product to the library."""
    is_quantized = weight.scale is not None
    return not _library_is_faster(rows, len(weight.expanded)) or (is_quantized and rows <= DECODING_ROWS)


def side_product(
    x: Tensor, weight: Tensor, dispatch: Dispatch | None, beside: Tensor, exact: bool, target: Target
) -> Tensor:
    """An adapter's first product has too few columns to fill the card, so it hides behind its layer's.

    That is safe only behind a kernel of ours: those let the next one start once their own input, x, is complete.
    """
    follows_ours = dispatch is not None or not _library_is_faster(len(x), beside.shape[1])
    needs_no_copy = x.is_contiguous() and weight.is_contiguous() and x.dtype == weight.dtype
    if not (target.is_hopper and follows_ours and needs_no_copy):
        return expanded_matmul(Quantized(x), Quantized(weight), torch.bfloat16, None, dispatch, exact, target)
    rows, experts = sorted_rows(Quantized(x), dispatch), 0 if dispatch is None else len(dispatch.counts)
    tiling = choose_tiling(rows, weight.shape[-2], 2, experts, 2, x.device)
    tiling = tiling._replace(prefetched=0, waits_late=tiling.overlapped)
    return gemm(Quantized(x), Quantized(weight), torch.bfloat16, None, dispatch, None, tiling)


def add_product(
    out: Tensor, x: Quantized, weight: Quantized, dispatch: Dispatch | None, target: Target = HOPPER
) -> None:
    experts = 0 if dispatch is None else len(dispatch.counts)
    gemm(
        x,
        weight,
        out.dtype,
        None,
        dispatch,
        out,
        shallow_tiling(len(out), x.expanded.shape[1], experts),
        target,
    )


def input_gradient(
    gradient: Quantized, weight: Quantized, dtype: torch.dtype, counts: Tensor | None, target: Target = HOPPER
) -> Tensor:
    if counts is None and _has_library_product(gradient, weight, dtype):
        return _library_product(gradient, weight)
    return gemm(gradient, weight, dtype, dispatch=None if counts is None else Dispatch(counts), target=target)


def weight_gradient(
    gradient: Quantized, x: Quantized, counts: Tensor | None, into: Tensor | None, target: Target = HOPPER
) -> Tensor:
    if counts is not None:
        return expert_gradients(gradient, x, counts, into, target)
    a, b = gradient.expanded, x.expanded
    if not a.shape[1]:
        return a.new_zeros(len(a), len(b), dtype=torch.float32) if into is None else into
    if not (_is_plain_bf16(gradient, x) and a.is_cuda):
        return gemm(gradient, x, torch.float32, into=into, target=target)
    if into is None:
        return torch.mm(a, b.T, out_dtype=torch.float32)
    return torch.addmm(into, a, b.T, out_dtype=torch.float32, out=into)
