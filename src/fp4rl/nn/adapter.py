"""A low-rank update that is added to a frozen layer's output, in BF16, and never to its weight."""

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
_WIDTH_MULTIPLE = 16


class Adapter(torch.nn.Module):
    """output[:, span] += scale * (x·aᵀ)·bᵀ, with factors of its own for each span, such as q, k and v.

    The FP32 masters hold the spans' factors one below the other. Passes read BF16 copies that sync() writes, in
    which `b` is scaled and block-diagonal, so that all spans take two products together.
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
        self.spans, self.rank, self.scale, self.shared = tuple(spans), rank, scale, shared
        self.revision = object()
        """Replaced by each sync. Several decoders may read one adapter, so it has its own."""
        of_a, of_b = (() if shared == factor else experts for factor in "ab")
        self.a = torch.nn.Parameter(torch.zeros(*of_a, len(spans) * rank, inputs, device=device))
        self.b = torch.nn.Parameter(torch.zeros(*of_b, sum(map(len, spans)), rank, device=device))
        width = len(spans) * rank + -len(spans) * rank % _WIDTH_MULTIPLE
        for name, size in (("lora_a", (*of_a, width, inputs)), ("lora_b", (*of_b, outputs, width))):
            self.register_buffer(name, torch.zeros(size, dtype=torch.bfloat16, device=device), False)

    def factors(self) -> list[tuple[Tensor, Tensor]]:
        """Views of each span's a [..., rank, inputs] and b [..., len(span), rank]."""
        rows = self.b.detach().split(list(map(len, self.spans)), dim=-2)
        return list(zip(self.a.detach().split(self.rank, dim=-2), rows, strict=True))

    def diagonal_blocks(self, lora_b: Tensor) -> list[Tensor]:
        return [
            lora_b[..., span.start : span.stop, index * self.rank : (index + 1) * self.rank]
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
        """The frozen layer's project(x), and x·aᵀ."""
        dispatch = None if self.shared == "a" else dispatch
        if not torch.is_grad_enabled():
            output = project(x)
            return output, backend.side_product(x, self.lora_a, dispatch, output)
        # The frozen product reads x through the same node, so that both of its gradients meet in one pass.
        passed, narrow = _Shrink.apply(x, self.a, self.lora_a, backend, dispatch)
        return project(passed if x.requires_grad else x), narrow

    def expand(self, output: Tensor, narrow: Tensor, backend: Backend, dispatch: Dispatch | None) -> Tensor:
        """Adds to `output` in place."""
        if dispatch is not None and self.shared != "a":
            # The rows are sorted already.
            dispatch = None if self.shared else Dispatch(dispatch.counts)
        return _Expand.apply(output, narrow, self.b, self, backend, dispatch)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.sync()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.lora_a, self.lora_b = self.lora_a.bfloat16(), self.lora_b.bfloat16()
        self.sync()
        return self

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale:g}, spans={len(self.spans)}, shared={self.shared}"


class _Shrink(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, lora_a: Tensor, backend: Backend, dispatch: Dispatch | None
    ) -> tuple[Tensor, Tensor]:
        ctx.setting = (lora_a, a.shape[-2], backend, dispatch)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x, backend.matmul(Quantized(x), Quantized(lora_a), torch.bfloat16, None, dispatch)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_x: Tensor | None, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (lora_a, used, backend, dispatch), (x,) = ctx.setting, ctx.saved_tensors
        of_a, narrow = None, Quantized(gradient.contiguous())
        if ctx.needs_input_grad[1]:
            padded = weight_gradient(narrow.expanded, None, Quantized(x), _PLAIN, backend, dispatch, None)
            of_a = padded[..., :used, :]
        if of_x is not None and dispatch is not None and dispatch.sources is not None:
            of_x += input_gradient(narrow, Quantized(lora_a), _PLAIN, backend, dispatch, x.dtype)
        elif of_x is not None:
            backend.add_product(of_x, narrow, Quantized(lora_a.mT), dispatch)
        return of_x, of_a, None, None, None


class _Expand(Function):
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
        ctx.setting = (adapter, backend, dispatch)
        ctx.mark_dirty(output)
        ctx.save_for_backward(narrow)
        backend.add_product(output, Quantized(narrow), Quantized(adapter.lora_b), dispatch)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (adapter, backend, dispatch), (narrow,) = ctx.setting, ctx.saved_tensors
        gradient, lora_b, of_b = gradient.contiguous(), Quantized(adapter.lora_b), None
        of_narrow = input_gradient(Quantized(gradient), lora_b, _PLAIN, backend, dispatch, narrow.dtype)
        if ctx.needs_input_grad[2]:
            whole = weight_gradient(gradient, None, Quantized(narrow), _PLAIN, backend, dispatch, None)
            of_b = torch.cat(adapter.diagonal_blocks(whole), dim=-2).mul_(adapter.scale)
        return gradient, of_narrow, of_b, None, None, None
