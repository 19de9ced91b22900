"""Causal attention from a fused q/k/v projection, over packed sequences."""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, CacheWrite, Heads, PackedLayout, Rotation


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, setting: tuple[Any, ...]
    ) -> Tensor:
        heads, rotation, layout, write, backend = ctx.setting = setting
        out, saved = backend.attend(backend.rotate(qkv, heads, rotation, write), heads, layout)
        ctx.save_for_backward(qkv, *saved)
        result: Tensor = out
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, rotation, layout, _, backend = ctx.setting
        qkv, *saved = ctx.saved_tensors
        # Rotating again is cheap, and keeping the result would take a tenth of a layer's saved memory.
        rotated = backend.rotate(qkv, heads, rotation, None)
        rotated_gradient = backend.attend_backward(gradient, rotated, tuple(saved), heads, layout)
        return *backend.rotate_backward(rotated_gradient, qkv, heads, rotation), None


def attention(
    qkv: Tensor,
    heads: Heads,
    rotation: Rotation,
    layout: PackedLayout,
    write: CacheWrite | None,
    backend: Backend,
) -> Tensor:
    """BF16 [tokens, heads.total * dim] to [tokens, heads.query * dim]."""
    out: Tensor = _Attention.apply(
        qkv, rotation.query_gain, rotation.key_gain, (heads, rotation, layout, write, backend)
    )
    return out.flatten(1)
