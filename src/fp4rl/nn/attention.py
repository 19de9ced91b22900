"""Causal attention from a fused q/k/v projection, over packed sequences."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, CacheWrite, Heads, PackedLayout, RotaryInputs


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None, setting: tuple[Any, ...]
    ) -> Tensor:
        ctx.setting = setting
        heads, rotation, layout, write, backend, show_rotated = setting
        rotated = backend.rotate(qkv, heads, rotation, write)
        show_rotated(rotated)
        out, saved = backend.attend(rotated, heads, layout)
        ctx.save_for_backward(qkv, *saved)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, rotation, layout, _, backend, _ = ctx.setting
        qkv, *saved = ctx.saved_tensors
        # Rotating again is cheap, and keeping the result would take a tenth of a layer's saved memory.
        rotated = backend.rotate(qkv, heads, rotation, None)
        rotated_gradient = backend.attend_backward(gradient, rotated, tuple(saved), heads, layout)
        return *backend.rotate_backward(rotated_gradient, qkv, heads, rotation), None


def attention(
    qkv: Tensor,
    heads: Heads,
    rotation: RotaryInputs,
    layout: PackedLayout,
    write: CacheWrite | None,
    backend: Backend,
    show_rotated: Callable[[Tensor], object] = lambda _: None,
) -> Tensor:
    """BF16 [tokens, heads.total * dim] to [tokens, heads.query * dim]."""
    setting = (heads, rotation, layout, write, backend, show_rotated)
    out: Tensor = _Attention.apply(qkv, rotation.query_gain, rotation.key_gain, setting)
    return out.flatten(1)
