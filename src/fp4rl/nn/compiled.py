"""The product as one opaque operator, so that torch.compile keeps a whole graph and leaves its bits alone.

The operator saves its unquantized inputs and quantizes them again in the backward pass.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fp4rl.backends import BackendName, Dispatch, Quantized, layer_backend
from fp4rl.nn.activation import Activation
from fp4rl.nn.product import NeededGradients, ProductSetup, backward, saved_operands
from fp4rl.recipes import Recipe, get_recipe

Method = TypeVar("Method", bound=Callable[..., Any])


def outside_graphs(method: Method) -> Method:
    """torch.compiler.disable, but without importing the compiler until it is in use."""
    disabled = torch._disable_dynamo(method)

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            return disabled(*arguments, **options)
        return method(*arguments, **options)

    return cast(Method, call)


def recipe_key(recipe: Recipe) -> str:
    """A recipe as text, which an operator can take."""
    return json.dumps(dataclasses.asdict(recipe))


@functools.cache
def _recipe(key: str) -> Recipe:
    return get_recipe(json.loads(key))


def _operands(
    x: Tensor, weight: Tensor, amax: Tensor | None, counts: Tensor | None, key: str, backend: str
) -> tuple[ProductSetup, Quantized, Quantized]:
    dispatch = None if counts is None else Dispatch(counts)
    setup = ProductSetup(_recipe(key), layer_backend(cast(BackendName, backend), x.device), dispatch)
    quantized_x = setup.backend.quantize(x, setup.recipe.activation)
    quantized_weight = setup.backend.quantize(weight, setup.recipe.weight, amax=amax)
    return setup, quantized_x, quantized_weight


@torch.library.custom_op("fp4rl::product", mutates_args=())
def compiled_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    amax: Tensor | None,
    counts: Tensor | None,
    key: str,
    backend: str,
) -> Tensor:
    setup, quantized_x, quantized_weight = _operands(x, weight, amax, counts, key, backend)
    return setup.backend.matmul(quantized_x, quantized_weight, x.dtype, bias, setup.dispatch)


@compiled_product.register_fake
def _product_shape(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[-2])


@torch.library.custom_op("fp4rl::product_gradients", mutates_args=())
def _gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    amax: Tensor | None,
    counts: Tensor | None,
    key: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    setup, quantized_x, quantized_weight = _operands(x, weight, amax, counts, key, backend)
    needed = NeededGradients(input=True, weight=True, bias=False)
    saved = saved_operands(setup, Activation(x, quantized_x), weight, quantized_weight, needed)
    of_input, of_weight, _ = backward(setup, gradient, saved, needed, x.dtype)
    assert of_input is not None and of_weight is not None
    return of_input.contiguous(), of_weight.to(weight.dtype).contiguous()


@_gradients.register_fake
def _gradient_shapes(gradient: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _bias, amax, counts, key, backend = inputs
    ctx.key = key
    ctx.backend = backend
    ctx.save_for_backward(x, weight, amax, counts)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_bias = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
    of_input, of_weight = _gradients(gradient, *ctx.saved_tensors, ctx.key, ctx.backend)
    return of_input, of_weight, of_bias, None, None, None, None


compiled_product.register_autograd(_backward, setup_context=_save)
