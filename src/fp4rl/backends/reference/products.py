"""Matrix products of quantized operands, dense and by expert."""

import torch
from torch import Tensor

from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.backends.reference.quantizers import expand

# A weight is widened in pieces of this many elements, which stay in a CPU's cache until they are used.
_PIECE = 1 << 19
# With these instructions a BF16 product is five times faster than FP32; without, many times slower.
FASTEST_PRECISION = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _bf16_sums(left: Tensor, right: Tensor) -> Tensor:
    """The library adds in FP32 but returns BF16, so a second product recovers what that rounding lost."""
    with torch.autocast("cpu", enabled=False):
        rounded = left @ right.T
        return rounded.float().add_(torch.addmm(rounded, left, right.T, beta=-1))


def _sums(left: Tensor, right: Tensor, precision: torch.dtype) -> Tensor:
    if precision == torch.bfloat16:
        usable = left.is_cpu and left.dtype == right.dtype == precision and left.numel()
        return _bf16_sums(left, right) if usable else _sums(left, right, torch.float32)
    left = left.to(precision)
    rows = max(_PIECE // max(right.shape[1], 1), 1) if right.is_contiguous() else len(right)
    sums = left.new_empty(len(left), len(right), dtype=torch.float32)
    with torch.autocast(left.device.type, enabled=False):
        if rows >= len(right):
            return (left @ right.to(precision).T).float()
        for piece, target in zip(right.split(rows), sums.split(rows, dim=1), strict=True):
            target.copy_(left @ piece.to(precision).T)
    return sums


def _scaled(sums: Tensor, row_scale: Tensor | None, column_scale: Tensor | None) -> Tensor:
    if row_scale is None:
        return sums if column_scale is None else sums.mul_(column_scale)
    return sums.mul_(row_scale[:, None] if column_scale is None else row_scale[:, None] * column_scale)


def _dense(left: Quantized, right: Quantized, precision: torch.dtype) -> Tensor:
    return _scaled(_sums(left.expanded, right.expanded, precision), left.scale, right.scale)


def _rows(operand: Quantized, which: Tensor | slice) -> Quantized:
    scale = operand.scale
    return Quantized(operand.expanded[which], scale if scale is None or len(scale) == 1 else scale[which])


def _spans(counts: Tensor) -> list[slice]:
    ends = counts.cumsum(0).tolist()
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _by_expert(x: Quantized, weight: Quantized, dispatch: Dispatch, precision: torch.dtype) -> Tensor:
    if dispatch.sources is not None:
        x = _rows(x, dispatch.sources)
    out = x.expanded.new_zeros(len(x.expanded), weight.expanded.shape[1], dtype=torch.float32)
    for expert, span in enumerate(_spans(dispatch.counts)):
        if span.stop > span.start:
            matrix = Quantized(
                weight.expanded[expert], None if weight.scale is None else weight.scale[expert]
            )
            out[span] = _dense(_rows(x, span), matrix, precision)
    return out


def matmul(
    x: Quantized,
    weight: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None,
    dispatch: Dispatch | None,
    precision: torch.dtype,
) -> Tensor:
    weight = Quantized(expand(weight), weight.scale)
    is_plain = dispatch is None and bias is None and x.scale is None and weight.scale is None
    if (
        is_plain
        and x.expanded.is_cpu
        and precision == dtype == x.expanded.dtype == weight.expanded.dtype == torch.bfloat16
    ):
        with torch.autocast("cpu", enabled=False):
            return x.expanded @ weight.expanded.T
    out = _dense(x, weight, precision) if dispatch is None else _by_expert(x, weight, dispatch, precision)
    if bias is not None:
        out += bias.to(dtype)
    return out.to(dtype)


def input_gradient(
    gradient: Quantized, weight: Quantized, dtype: torch.dtype, counts: Tensor | None
) -> Tensor:
    is_plain = counts is None and gradient.scale is None and weight.scale is None and dtype == torch.bfloat16
    precision = FASTEST_PRECISION if is_plain else torch.float32
    return matmul(gradient, weight, dtype, None, None if counts is None else Dispatch(counts), precision)


def weight_gradient(gradient: Quantized, x: Quantized, counts: Tensor | None, into: Tensor | None) -> Tensor:
    def over(tokens: slice) -> Tensor:
        sums = _sums(gradient.expanded[:, tokens], x.expanded[:, tokens], torch.float32)
        return _scaled(sums, gradient.scale, x.scale)

    result = over(slice(None)) if counts is None else torch.stack([over(span) for span in _spans(counts)])
    return result if into is None else into.add_(result)
