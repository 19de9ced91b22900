"""A low-rank update that is added to a frozen layer's output, in BF16, and never to its weight."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Dispatch, Quantized
from fp4rl.nn.product import input_gradient, weight_gradient
from fp4rl.recipes import Recipe

Shared = Literal["a", "b"] | None
"""Which factor all experts have in common."""

ADAPTER_MODULE = "fp4rl_lora"
"""An adapter's name within its layer. Users' own hooks may have taken the plainer ones."""

_PLAIN = Recipe("bf16")
# Narrower operands would miss the tensor cores' aligned loads.
_RANK_MULTIPLE = 16


class Adapter(torch.nn.Module):
    """output[:, span] += scale * (x·aᵀ)·bᵀ, with factors of its own for each span, such as q, k and v.

    `a` and `b` are the FP32 masters, which hold the spans' factors one below the other. Passes read `lora_a` and
    `lora_b`, the BF16 copies that sync() writes. `lora_b` is scaled and block-diagonal, so that all spans take two
    products together: shrink() goes down to the rank by `lora_a`, and expand() up to the outputs by `lora_b`.
    """

    lora_a: Tensor
    lora_b: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        spans: Sequence[range],
        rank: int,
        scale: float,
        shared: Shared = None,
        device: Any = None,
    ) -> None:
        """`shape` is the weight's, [outputs, inputs] or [experts, outputs, inputs]."""
        super().__init__()
        *experts, outputs, inputs = shape
        self.spans = tuple(spans)
        self.rank = rank
        self.scale = scale
        self.shared = shared
        self.revision = object()
        """Replaced by each sync. Several decoders may read one adapter, so it has its own."""
        a_experts = [] if shared == "a" else experts
        b_experts = [] if shared == "b" else experts
        total_rank = len(spans) * rank
        adapted_outputs = sum(len(span) for span in spans)
        self.a = torch.nn.Parameter(torch.zeros(*a_experts, total_rank, inputs, device=device))
        self.b = torch.nn.Parameter(torch.zeros(*b_experts, adapted_outputs, rank, device=device))
        padded_rank = math.ceil(total_rank / _RANK_MULTIPLE) * _RANK_MULTIPLE
        lora_a = torch.zeros(*a_experts, padded_rank, inputs, dtype=torch.bfloat16, device=device)
        lora_b = torch.zeros(*b_experts, outputs, padded_rank, dtype=torch.bfloat16, device=device)
        self.register_buffer("lora_a", lora_a, persistent=False)
        self.register_buffer("lora_b", lora_b, persistent=False)

    @property
    def is_dense(self) -> bool:
        """Whether its layer has no experts."""
        return self.a.dim() == self.b.dim() == 2

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Views of each span's a [..., rank, inputs] and b [..., len(span), rank]."""
        a_parts = self.a.detach().split(self.rank, dim=-2)
        b_parts = self.b.detach().split([len(span) for span in self.spans], dim=-2)
        return list(zip(a_parts, b_parts, strict=True))

    def diagonal_blocks(self, matrix: Tensor) -> list[Tensor]:
        """Views of each span's block in `lora_b`, or in its gradient."""
        return [
            matrix[..., span.start : span.stop, index * self.rank : (index + 1) * self.rank]
            for index, span in enumerate(self.spans)
        ]

    @torch.no_grad()
    def sync(self) -> None:
        """In place, so that CUDA graphs stay valid."""
        self.revision = object()
        self.lora_a[..., : self.a.shape[-2], :] = self.a
        for block, (_, b) in zip(self.diagonal_blocks(self.lora_b), self.factors(), strict=True):
            block.copy_(b * self.scale)

    def delta(self) -> Tensor:
        """What merging adds to the weight, in FP32. No pass forms it."""
        return self.lora_b.float() @ self.lora_a.float()

    def shrink(
        self, x: Tensor, project: Callable[[Tensor], Tensor], backend: Backend, dispatch: Dispatch | None
    ) -> tuple[Tensor, Tensor]:
        """The frozen layer's project(x), and the `narrow` x·lora_aᵀ that expand() takes."""
        if self.shared == "a":
            dispatch = None
        if not torch.is_grad_enabled():
            output = project(x)
            return output, backend.side_product(x, self.lora_a, dispatch, output)
        # The frozen product reads x through the same node, so that both of its gradients meet in one pass.
        same_x, narrow = _Shrink.apply(x, self.a, self, backend, dispatch)
        output = project(same_x if x.requires_grad else x)
        return output, narrow

    def expand(self, output: Tensor, narrow: Tensor, backend: Backend, dispatch: Dispatch | None) -> Tensor:
        """Adds narrow·lora_bᵀ to `output` in place."""
        if self.shared == "b":
            dispatch = None
        elif self.shared is None and dispatch is not None:
            # shrink() has sorted the rows already.
            dispatch = Dispatch(dispatch.counts)
        return _Expand.apply(output, narrow, self.b, self, backend, dispatch)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.sync()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.lora_a = self.lora_a.bfloat16()
        self.lora_b = self.lora_b.bfloat16()
        self.sync()
        return self

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}, spans={len(self.spans)}, shared={self.shared}"


class _Shrink(Function):
    """Computes with the copy `lora_a`, and gives the gradient to the master `a`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, adapter: Adapter, backend: Backend, dispatch: Dispatch | None
    ) -> tuple[Tensor, Tensor]:
        ctx.lora_a = lora_a = adapter.lora_a
        ctx.total_rank = a.shape[-2]
        ctx.backend = backend
        ctx.dispatch = dispatch
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        if adapter.is_dense:
            return x, backend.shrink(x, lora_a)
        return x, backend.matmul(Quantized(x), Quantized(lora_a), torch.bfloat16, None, dispatch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_gradient: Tensor | None, narrow_gradient: Tensor) -> tuple[Tensor | None, ...]:
        """`x_gradient` comes from the frozen product, and the adapter's part is added to it in place."""
        backend = ctx.backend
        dispatch = ctx.dispatch
        (x,) = ctx.saved_tensors
        gradient = narrow_gradient.contiguous()
        a_gradient = None
        if ctx.needs_input_grad[1]:
            padded = weight_gradient(gradient, None, Quantized(x), _PLAIN, backend, dispatch, None)
            a_gradient = padded[..., : ctx.total_rank, :]
        if x_gradient is not None:
            if dispatch is not None and dispatch.sources is not None:
                lora_a = Quantized(ctx.lora_a)
                x_gradient += input_gradient(Quantized(gradient), lora_a, _PLAIN, backend, dispatch, x.dtype)
            else:
                backend.add_product(x_gradient, Quantized(gradient), Quantized(ctx.lora_a.mT), dispatch)
        return x_gradient, a_gradient, None, None, None


class _Expand(Function):
    """Computes with the copy `lora_b`, and gives the gradient to the master `b`."""

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        narrow: Tensor,
        b: Tensor,
        adapter: Adapter,
        backend: Backend,
        dispatch: Dispatch | None,
    ) -> Tensor:
        ctx.adapter = adapter
        ctx.backend = backend
        ctx.dispatch = dispatch
        ctx.mark_dirty(output)
        ctx.save_for_backward(narrow)
        backend.add_product(output, Quantized(narrow), Quantized(adapter.lora_b), dispatch)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        adapter = ctx.adapter
        backend = ctx.backend
        dispatch = ctx.dispatch
        (narrow,) = ctx.saved_tensors
        gradient = gradient.contiguous()
        lora_b = Quantized(adapter.lora_b)
        narrow_gradient = input_gradient(Quantized(gradient), lora_b, _PLAIN, backend, dispatch, narrow.dtype)
        b_gradient = None
        if ctx.needs_input_grad[2]:
            whole = weight_gradient(gradient, None, Quantized(narrow), _PLAIN, backend, dispatch, None)
            b_gradient = torch.cat(adapter.diagonal_blocks(whole), dim=-2).mul_(adapter.scale)
        return gradient, narrow_gradient, b_gradient, None, None, None
