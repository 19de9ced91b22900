"""y = x·Wᵀ + b on quantized operands, with gradients passed straight through the quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Dispatch, Quantized
from fp4rl.nn.activation import Activation
from fp4rl.recipes import Recipe


class Plan(NamedTuple):
    recipe: Recipe
    backend: Backend
    dispatch: Dispatch | None = None
    accumulator: Tensor | None = None
    """An FP32 parameter whose .grad the weight gradient is added to directly, which saves a pass over it."""


_NOTHING = Quantized(None)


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
    places = None if dispatch is None else dispatch.places
    return result if places is None else backend.combine(result, places, None)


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


def saved_operands(
    plan: Plan, x: Activation, weight: Tensor, quantized: Quantized, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The least that backward() needs for the gradients of input and weight that `needs` asks for."""
    recipe = plan.recipe
    for_weight = (
        Quantized(x.handle) if recipe.wgrad_activation.source == "original" else x.quantized.compact()
    )
    if recipe.dgrad_weight.source == "original":
        quantized = Quantized(weight)
    elif not recipe.weight.fits_e4m3:
        quantized = quantized.compact()
    return (*(for_weight if needs[1] else _NOTHING), *(quantized if needs[0] else _NOTHING))


def backward(
    plan: Plan,
    gradient: Tensor,
    saved: tuple[Tensor | None, ...],
    needs: tuple[bool, ...],
    dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Gradients of input, weight and bias."""
    recipe, backend, dispatch, accumulator = plan
    fields = len(Quantized._fields)
    x, weight = Quantized(*saved[:fields]), Quantized(*saved[fields:])
    gradient = gradient.contiguous()
    of_input = of_weight = row_amax = None
    if needs[0]:
        quantized = backend.quantize(gradient, recipe.dgrad_gradient)
        row_amax = quantized.amax if recipe.dgrad_gradient.outer == "row" else None
        of_input = input_gradient(quantized, weight, recipe, backend, dispatch, dtype)
    if needs[1]:
        into = None if accumulator is None else accumulator.grad
        of_weight = weight_gradient(gradient, row_amax, x, recipe, backend, dispatch, into)
        if accumulator is not None:
            accumulator.grad, of_weight = of_weight, None
    return of_input, of_weight, gradient.sum(0, dtype=torch.float32) if needs[2] else None


class _Product(Function):
    @staticmethod
    def forward(
        ctx: Any,
        handle: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x: Quantized,
        quantized: Quantized,
        plan: Plan,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.plan, ctx.input_dtype = plan, handle.dtype
        ctx.save_for_backward(
            *saved_operands(plan, Activation(handle, x), weight, quantized, ctx.needs_input_grad)
        )
        return plan.backend.matmul(x, quantized, dtype, bias, plan.dispatch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = backward(ctx.plan, gradient, ctx.saved_tensors, ctx.needs_input_grad, ctx.input_dtype)
        return *gradients, None, None, None, None


def product(
    x: Activation, weight: Tensor, quantized: Quantized, bias: Tensor | None, plan: Plan, dtype: torch.dtype
) -> Tensor:
    return _Product.apply(x.handle, weight, bias, x.quantized, quantized, plan, dtype)
