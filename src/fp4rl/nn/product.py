"""y = x·Wᵀ + b on quantized operands, with gradients passed straight through the quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Dispatch, Quantized
from fp4rl.nn.activation import Activation
from fp4rl.recipes import Recipe


class ProductSetup(NamedTuple):
    """What a product needs beside its operands, in both passes."""

    recipe: Recipe
    backend: Backend
    dispatch: Dispatch | None = None
    accumulator: Tensor | None = None
    """An FP32 parameter whose .grad the weight gradient is added to directly, which saves a pass over it."""


class NeededGradients(NamedTuple):
    input: bool
    weight: bool
    bias: bool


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
    counts = None if dispatch is None else dispatch.counts
    result = backend.input_gradient(gradient, transposed, dtype, counts)
    if dispatch is None or dispatch.places is None:
        return result
    return backend.combine(result, dispatch.places, None)


def _padded_rows(
    tokens: int, counts: Tensor | None, multiple: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Row indices that pad each expert's tokens with -1 to a multiple, and the counts after padding."""
    if multiple == 1 or (counts is None and tokens and tokens % multiple == 0):
        return None, counts
    experts = 0 if counts is None else len(counts)
    # The host does not know the counts, so each expert gets room for one more block.
    blocks = max((tokens + multiple - 1) // multiple + experts, 1)
    places = torch.arange(blocks * multiple, device=device, dtype=torch.int32)
    if counts is None:
        return places.masked_fill(places >= tokens, -1), None
    padded_counts = (counts + multiple - 1) // multiple * multiple
    ends = counts.cumsum(0, dtype=torch.int32)
    padded_ends = padded_counts.cumsum(0, dtype=torch.int32)
    starts = ends - counts
    padded_starts = padded_ends - padded_counts
    expert = torch.searchsorted(padded_ends, places, right=True).clamp_(max=experts - 1)
    rows = places + (starts - padded_starts)[expert]
    return rows.masked_fill(rows >= ends[expert], -1), padded_counts


def _input_rows(rows: Tensor | None, sources: Tensor | None) -> Tensor | None:
    """The input's row for each of the gradient's padded `rows`. None stands for all rows in order."""
    if sources is None:
        return rows
    if rows is None:
        return sources
    return sources[rows].masked_fill(rows < 0, -1)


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
    counts = None if dispatch is None else dispatch.counts
    sources = None if dispatch is None or len(gradient) == 0 else dispatch.sources
    multiple = max(left.multiple, right.multiple, 16 if left.hadamard else 1)
    rows, counts = _padded_rows(len(gradient), counts, multiple, gradient.device)
    x_rows = _input_rows(rows, sources)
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
    setup: ProductSetup, x: Activation, weight: Tensor, quantized: Quantized, needed: NeededGradients
) -> tuple[Tensor | None, ...]:
    """The least that backward() must have: the fields of the input, and then those of the weight."""
    recipe = setup.recipe
    if not needed.weight:
        saved_input = _NOTHING
    elif recipe.wgrad_activation.source == "original":
        saved_input = Quantized(x.handle)
    else:
        saved_input = x.quantized.compact()
    if not needed.input:
        saved_weight = _NOTHING
    elif recipe.dgrad_weight.source == "original":
        saved_weight = Quantized(weight)
    elif recipe.weight.fits_e4m3:
        saved_weight = quantized
    else:
        saved_weight = quantized.compact()
    return (*saved_input, *saved_weight)


def backward(
    setup: ProductSetup,
    gradient: Tensor,
    saved: tuple[Tensor | None, ...],
    needed: NeededGradients,
    dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Gradients of input, weight and bias."""
    recipe, backend, dispatch, accumulator = setup
    fields = len(Quantized._fields)
    x = Quantized(*saved[:fields])
    weight = Quantized(*saved[fields:])
    gradient = gradient.contiguous()
    of_input = of_weight = of_bias = None
    row_amax = None
    if needed.input:
        quantized = backend.quantize(gradient, recipe.dgrad_gradient)
        if recipe.dgrad_gradient.outer == "row":
            row_amax = quantized.amax
        of_input = input_gradient(quantized, weight, recipe, backend, dispatch, dtype)
    if needed.weight:
        if accumulator is None:
            of_weight = weight_gradient(gradient, row_amax, x, recipe, backend, dispatch, None)
        else:
            into = accumulator.grad
            accumulator.grad = weight_gradient(gradient, row_amax, x, recipe, backend, dispatch, into)
    if needed.bias:
        of_bias = gradient.sum(0, dtype=torch.float32)
    return of_input, of_weight, of_bias


class _Product(Function):
    @staticmethod
    def forward(
        ctx: Any,
        handle: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x: Quantized,
        quantized: Quantized,
        setup: ProductSetup,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.setup = setup
        ctx.input_dtype = handle.dtype
        needed = NeededGradients(*ctx.needs_input_grad[:3])
        ctx.save_for_backward(*saved_operands(setup, Activation(handle, x), weight, quantized, needed))
        return setup.backend.matmul(x, quantized, dtype, bias, setup.dispatch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = NeededGradients(*ctx.needs_input_grad[:3])
        gradients = backward(ctx.setup, gradient, ctx.saved_tensors, needed, ctx.input_dtype)
        return *gradients, None, None, None, None


def product(
    x: Activation,
    weight: Tensor,
    quantized: Quantized,
    bias: Tensor | None,
    setup: ProductSetup,
    dtype: torch.dtype,
) -> Tensor:
    if not torch.is_grad_enabled():
        # A short prefill waits for the host, and autograd's bookkeeping would add to that.
        return setup.backend.matmul(x.quantized, quantized, dtype, bias, setup.dispatch)
    return _Product.apply(x.handle, weight, bias, x.quantized, quantized, setup, dtype)
