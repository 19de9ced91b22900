"""y = x·Wᵀ + b on quantized operands, with gradients passed straight through the quantizers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Dispatch, Quantized
from fp4rl.nn.activation import Activation
from fp4rl.nn.gradients import input_gradient, weight_gradient
from fp4rl.recipes import Recipe


class Plan(NamedTuple):
    recipe: Recipe
    backend: Backend
    dispatch: Dispatch | None = None
    accumulator: Tensor | None = None
    """An FP32 parameter whose .grad the weight gradient is added to directly, which saves a pass over it."""


_NOTHING = Quantized(None)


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
    result: Tensor = _Product.apply(x.handle, weight, bias, x.quantized, quantized, plan, dtype)
    return result
