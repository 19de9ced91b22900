"""Choosing experts for tokens, and the block that runs them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Dispatch
from fp4rl.nn.activation import Activation, swiglu
from fp4rl.nn.weight import QuantizedLayer


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top_k: int, renormalize: bool, forced: Tensor | None, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        choices, gates = backend.route(logits, top_k, renormalize, forced)
        ctx.renormalize = renormalize
        ctx.save_for_backward(logits, choices, gates)
        return choices, gates

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, choices, gates = ctx.saved_tensors
        weighted = gradient * gates
        mean = weighted.sum(-1, keepdim=True)
        if ctx.renormalize:
            result = torch.zeros_like(logits).scatter_(1, choices.long(), weighted - gates * mean)
        else:
            result = (logits.softmax(-1) * -mean).scatter_add_(1, choices.long(), weighted)
        return result, None, None, None, None


def route(
    logits: Tensor, top_k: int, renormalize: bool, forced: Tensor | None, backend: Backend
) -> tuple[Tensor, Tensor]:
    """Each token's experts and gates. `forced` fixes the experts; the gates still follow the logits."""
    choices, gates = _Route.apply(logits, top_k, renormalize, forced, backend)
    return choices, gates


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gates: Tensor, places: Tensor, backend: Backend) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(rows, places, gates)
        return backend.combine(rows, places, gates)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.backend.combine_backward(gradient, *ctx.saved_tensors), None, None


def run_experts(
    x: Activation, choices: Tensor, gates: Tensor, gate_up: QuantizedLayer, down: QuantizedLayer
) -> Tensor:
    """SwiGLU experts. Each token was quantized once, and its experts read those bytes where they lie."""
    device = x.handle.device
    backend = gate_up.backend_on(device)
    dispatch = backend.dispatch(choices, len(gate_up.weight))
    hidden = swiglu(gate_up(x.handle, dispatch, quantized=x.quantized), down.input_form(device), backend)
    in_order = Dispatch(dispatch.counts)
    adapter = down.low_rank
    if adapter is None or adapter.shared != "b":
        rows = down(hidden.handle, in_order, quantized=hidden.quantized)
        return _Combine.apply(rows, gates, dispatch.places, backend)
    # A factor that all experts share expands once for each token, after their sum.
    rows, narrow = adapter.shrink(
        hidden.handle,
        lambda x: down(x, in_order, quantized=hidden.quantized, adapted=False),
        backend,
        in_order,
    )
    summed = _Combine.apply(rows, gates, dispatch.places, backend)
    summed_narrow = _Combine.apply(narrow, gates, dispatch.places, backend)
    return adapter.expand(summed, summed_narrow, backend, None)
