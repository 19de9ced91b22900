"""The two backward products of a linear layer, with their operands as the recipe says."""

import torch
from torch import Tensor

from fp4rl.backends import Backend, Dispatch, Quantized
from fp4rl.recipes import Recipe


def input_gradient(
    gradient: Quantized,
    weight: Quantized,
    recipe: Recipe,
    backend: Backend,
    dispatch: Dispatch | None,
    dtype: torch.dtype,
) -> Tensor:
    """dy·W. If the recipe reads the original weight, that is what `weight.values` holds."""
    operand = recipe.dgrad_weight
    if operand.source == "reused":
        transposed = Quantized(backend.transpose(weight), weight.scale)
    else:
        dense = weight.expanded if operand.source == "original" else backend.dequantize(weight)
        transposed = backend.quantize(dense.mT, operand)
    result = backend.input_gradient(
        gradient, transposed, dtype, None if dispatch is None else dispatch.counts
    )
    return (
        result
        if dispatch is None or dispatch.places is None
        else backend.combine(result, dispatch.places, None)
    )


def _padded_rows(
    tokens: int, counts: Tensor | None, multiple: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Row indices that pad each expert's tokens with -1 to a multiple, and the counts after padding."""
    if multiple == 1 or (counts is None and tokens and tokens % multiple == 0):
        return None, counts
    experts = 0 if counts is None else len(counts)
    places = torch.arange(
        max(-(-tokens // multiple) + experts, 1) * multiple, device=device, dtype=torch.int32
    )
    if counts is None:
        return places.masked_fill(places >= tokens, -1), None
    padded = (counts + multiple - 1) // multiple * multiple
    ends, padded_ends = counts.cumsum(0, dtype=torch.int32), padded.cumsum(0, dtype=torch.int32)
    expert = torch.searchsorted(padded_ends, places, right=True).clamp_(max=experts - 1)
    rows = places + ((ends - counts) - (padded_ends - padded))[expert]
    return rows.masked_fill(rows >= ends[expert], -1), padded


def weight_gradient(
    gradient: Tensor,
    row_amax: Tensor | None,
    x: Quantized,
    recipe: Recipe,
    backend: Backend,
    dispatch: Dispatch | None,
    into: Tensor | None,
) -> Tensor:
    """dyᵀ·x in FP32. If the recipe reads the original activation, that is what `x.values` holds."""
    left, right = recipe.wgrad_gradient, recipe.wgrad_activation
    counts, sources, _ = dispatch or (None, None, None)
    sources = sources if gradient.shape[0] else None
    multiple = max(left.multiple, right.multiple, 16 if left.hadamard else 1)
    rows, counts = _padded_rows(len(gradient), counts, multiple, gradient.device)
    x_rows = rows if sources is None else sources if rows is None else sources[rows].masked_fill(rows < 0, -1)
    factor = None
    if right.source != "reused":
        dense = x.expanded if right.source == "original" else backend.dequantize(x)
        x_columns = backend.quantize_columns(dense, right, x_rows)
    elif recipe.activation.outer == "tensor":
        x_columns = Quantized(backend.transpose(x, x_rows), x.scale)
    else:
        # A token's scale runs along the sum here, so it moves to the gradient, which is quantized anyway.
        assert x.scale is not None
        x_columns = Quantized(backend.transpose(x, x_rows))
        factor = x.scale if sources is None else x.scale[sources]
    columns = backend.quantize_columns(gradient, left, rows, factor=factor, row_amax=row_amax)
    return backend.weight_gradient(columns, x_columns, counts, into)
