"""Quantized inputs, and the norms and SwiGLU that produce them directly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Gating, Norm, Quantized
from fp4rl.recipes import Operand, Recipe


class Activation(NamedTuple):
    """An input [tokens, features] that was quantized once and can feed any number of layers."""

    handle: Tensor
    """Receives the gradient. It holds the unquantized numbers only if they were asked for."""
    quantized: Quantized


class InputForm(NamedTuple):
    """What a layer needs of its input."""

    operand: Operand
    pack: bool
    keep_original: bool


def input_form(recipe: Recipe, backend: Backend, learns: bool) -> InputForm:
    keep_original = learns and recipe.wgrad_activation.source == "original"
    already_small = recipe.activation.fits_e4m3 and backend.expands_to_e4m3
    pack = learns and not keep_original and not already_small
    return InputForm(recipe.activation, pack, keep_original)


def quantize_input(x: Tensor, form: InputForm, backend: Backend) -> Activation:
    return Activation(x, backend.quantize(x.detach(), form.operand, pack=form.pack))


def _handle(original: Tensor | None, quantized: Quantized, like: Tensor) -> Tensor:
    return like.new_empty_strided(quantized.expanded.shape, (0, 0)) if original is None else original


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        gain: Tensor,
        bias: Tensor | None,
        options: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor, Quantized]:
        ctx.options = options
        settings, form, backend = options
        quantized, stream, original = backend.norm(x, residual, Norm(gain, bias, *settings), *form)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stream, gain)
        return _handle(original, quantized, x), stream, quantized

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, gradient: Tensor | None, stream_gradient: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        settings, _form, backend = ctx.options
        stream, gain = ctx.saved_tensors
        total = stream_gradient
        gain_gradient = bias_gradient = None
        if gradient is not None:
            total, gain_gradient = backend.norm_backward(
                gradient, stream_gradient, stream, Norm(gain, None, *settings)
            )
            bias_gradient = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        residual_gradient = total if ctx.needs_input_grad[1] else None
        return total, residual_gradient, gain_gradient, bias_gradient, None


def normalize(
    x: Tensor, residual: Tensor | None, norm: Norm, form: InputForm, backend: Backend
) -> tuple[Activation, Tensor]:
    """The quantized norm of x + residual, and that sum."""
    gain, bias, *settings = norm
    handle, stream, quantized = _Norm.apply(x, residual, gain, bias, (settings, form, backend))
    return Activation(handle, quantized), stream


class _SwiGLU(Function):
    @staticmethod
    def forward(
        ctx: Any, gate_up: Tensor, form: InputForm, backend: Backend, gating: Gating
    ) -> tuple[Tensor, Quantized]:
        quantized, original = backend.swiglu(gate_up, *form, gating)
        ctx.gating = gating
        ctx.backend = backend
        ctx.save_for_backward(gate_up)
        return _handle(original, quantized, gate_up), quantized

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return ctx.backend.swiglu_backward(gradient, *ctx.saved_tensors, ctx.gating), None, None, None


def swiglu(gate_up: Tensor, form: InputForm, backend: Backend, gating: Gating = "silu") -> Activation:
    """The quantized gating(gate) * up of [tokens, gate columns then up columns]."""
    return Activation(*_SwiGLU.apply(gate_up, form, backend, gating))
