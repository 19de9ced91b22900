"""Gated DeltaNet's convolution and recurrence, with their gradient over packed sequences."""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, DeltaHeads, DeltaInputs, PackedLayout


class _DeltaRule(Function):
    @staticmethod
    def forward(
        ctx: Any, heads: DeltaHeads, layout: PackedLayout, backend: Backend, *inputs: Tensor
    ) -> Tensor:
        ctx.setting = (heads, layout, backend)
        ctx.save_for_backward(*inputs)
        return backend.delta_rule(DeltaInputs(*inputs), heads, layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, layout, backend = ctx.setting
        return (
            None,
            None,
            None,
            *backend.delta_rule_backward(gradient, DeltaInputs(*ctx.saved_tensors), heads, layout),
        )


def delta_rule(inputs: DeltaInputs, heads: DeltaHeads, layout: PackedLayout, backend: Backend) -> Tensor:
    """BF16 [tokens, heads.outputs]."""
    out: Tensor = _DeltaRule.apply(heads, layout, backend, *inputs)
    return out
