"""When a product reads its weight packed."""

import torch
from torch import Tensor

from fp4rl.backends.hopper.packed_gemm import can_multiply, packed_gemm
from fp4rl.backends.kernels.products import expanded_matmul, sorted_rows
from fp4rl.backends.kernels.quantizers import expanded
from fp4rl.backends.kernels.target import HOPPER
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats.elements import E4M3

_PACKED_ROWS = 64
_WIDE_COLUMNS = 16384


def _packed_is_faster(rows: int, weight: Quantized, dispatch: Dispatch | None) -> bool:
    """Decoding weights costs arithmetic, which pays only where every multiprocessor has a share of it."""
    if dispatch is not None:
        rows_per_expert = _PACKED_ROWS // 4 if weight.is_expanded else _PACKED_ROWS
        return rows <= rows_per_expert * len(dispatch.counts)
    if not weight.is_expanded:
        return rows <= _PACKED_ROWS
    return rows <= 32 and weight.expanded.dtype == E4M3 and len(weight.expanded) >= _WIDE_COLUMNS


def matmul(
    x: Quantized,
    weight: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None,
    dispatch: Dispatch | None,
    exact: bool,
) -> Tensor:
    rows = sorted_rows(x, dispatch)
    if not weight.is_expanded and weight.expanded.dtype == torch.bfloat16:
        x = x._replace(values=x.expanded.bfloat16())
    if _packed_is_faster(rows, weight, dispatch) and can_multiply(x, weight, dtype):
        return packed_gemm(x, weight, bias, dispatch)
    return expanded_matmul(x, expanded(weight), dtype, bias, dispatch, exact, HOPPER)
