"""The embedding and the head, which stay in BF16, and log-probs that never hold all logits at once."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Quantized, TokenScores
from fp4rl.nn.weight import QuantizedLayer

_LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 5 << 26}
LOGITS_BYTES = 2 * _LOGITS_PER_CHUNK["cuda"]
"""What a chunk of logits takes on a GPU."""


class Vocabulary(QuantizedLayer):
    """One matrix [vocabulary, width], as an embedding, a head, or both. Its gradient is added in place."""

    def __init__(self, size: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(size, width))
        self.configure("bf16", backend, "the vocabulary")

    def chunk_tokens(self) -> int:
        """How many tokens' logits are held at once."""
        return (
            max(_LOGITS_PER_CHUNK[self.quantized_weight().expanded.device.type] // len(self.weight) // 128, 1)
            * 128
        )

    def embed(self, tokens: Tensor) -> Tensor:
        result: Tensor = _Embed.apply(self.weight, tokens, self.quantized_weight().expanded)
        return result

    def logits(self, hidden: Tensor) -> Tensor:
        """BF16, without a gradient."""
        backend = self.backend_on(hidden.device)
        return backend.matmul(Quantized(hidden.detach()), self.quantized_weight(), torch.bfloat16, None, None)

    def logprobs(
        self, hidden: Tensor, tokens: Tensor, temperature: float, chunk_tokens: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The tokens' log-probs, and without a gradient the entropies. Both passes work chunk by chunk.

        `tokens` is [rows], or [rows, count] for several at each position, the sampled one first.
        """
        logprobs, entropy = _LogProbs.apply(
            hidden, self.weight, tokens, self, temperature, chunk_tokens or self.chunk_tokens()
        )
        return logprobs, entropy


def logprobs_at(logits: Tensor, ids: Tensor, log_normalizer: Tensor, temperature: float) -> Tensor:
    """FP32 log-probs of `ids` [rows, count]."""
    return logits.gather(1, ids).float() / temperature - log_normalizer[:, None]


def _gradient_for_several(
    logits: Tensor, ids: Tensor, log_normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    probabilities = logits.float().div_(temperature).sub_(log_normalizer[:, None]).exp_()
    total = probabilities.mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, ids, gradient)
    return total.div_(temperature).bfloat16()


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, rounded: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(tokens)
        return rounded.index_select(0, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.index_add_(0, *ctx.saved_tensors, gradient.float())
        return None, None, None


class _LogProbs(Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        tokens: Tensor,
        head: Vocabulary,
        temperature: float,
        chunk: int,
    ) -> tuple[Tensor, Tensor]:
        backend = head.backend_on(hidden.device)
        parts = []
        for rows, targets in zip(hidden.split(chunk), tokens.split(chunk), strict=True):
            ctx.last_logits = None
            ctx.last_logits = head.logits(rows)
            sampled = targets if targets.dim() == 1 else targets[:, 0].contiguous()
            part = backend.score(ctx.last_logits, sampled, temperature)
            if targets.dim() == 2:
                others = logprobs_at(ctx.last_logits, targets[:, 1:], part.log_normalizer, temperature)
                part = part._replace(logprobs=torch.cat([part.logprobs[:, None], others], dim=1))
            parts.append(part)
        scores = TokenScores(*map(torch.cat, zip(*parts, strict=True)))
        ctx.setting = head, temperature, chunk
        ctx.save_for_backward(hidden, tokens, scores.log_normalizer)
        ctx.mark_non_differentiable(scores.entropy)
        return scores.logprobs, scores.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        head, temperature, chunk = ctx.setting
        backend = head.backend_on(gradient.device)
        transposed = Quantized(head.quantized_weight().expanded.T)
        chunks = zip(*(tensor.split(chunk) for tensor in (*ctx.saved_tensors, gradient)), strict=True)
        parts = []
        # Last chunk first, because its logits are still here.
        for rows, targets, log_normalizer, incoming in reversed(list(chunks)):
            logits, ctx.last_logits = head.logits(rows) if ctx.last_logits is None else ctx.last_logits, None
            of_logits = backend.logits_gradient if targets.dim() == 1 else _gradient_for_several
            logits = of_logits(logits, targets, log_normalizer, incoming, temperature)
            parts.append(backend.input_gradient(Quantized(logits), transposed, rows.dtype, None))
            if ctx.needs_input_grad[1]:
                head.weight.grad = backend.weight_gradient(
                    Quantized(logits.T), Quantized(rows.T), None, head.weight.grad
                )
            del logits
        return torch.cat(parts[::-1]), *[None] * 5
