"""The embedding and the head, which stay in BF16, and log-probs that never hold all logits at once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from fp4rl.backends import Backend, Quantized
from fp4rl.backends.records import Temperature, by_row
from fp4rl.nn.activation import Activation
from fp4rl.nn.divergence import TeacherRows, divergence, row_pieces
from fp4rl.nn.weight import QuantizedLayer

_LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 5 << 26}
LOGITS_BYTES = 2 * _LOGITS_PER_CHUNK["cuda"]
"""What a chunk of logits takes on a GPU."""
_CHUNK_MULTIPLE = 128
# Far below where exp gives 0. A logit that was cut would otherwise give 0 times infinity.
_LEAST_LOGPROB = -1e4


def round_chunk_tokens(most: int) -> int:
    """Down to a size that a chunk of logits may have, or else up to the smallest."""
    return max(most // _CHUNK_MULTIPLE, 1) * _CHUNK_MULTIPLE


class Vocabulary(QuantizedLayer):
    """One matrix [vocabulary, width], as an embedding, a head, or both. Its gradient is added in place."""

    def __init__(self, size: int, width: int, backend: Backend) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(size, width))
        self.configure("bf16", backend, "the vocabulary")
        self.store.accumulates_in_place = True

    def chunk_tokens(self) -> int:
        """How many tokens' logits are held at once."""
        device = self.quantized_weight().expanded.device
        return round_chunk_tokens(_LOGITS_PER_CHUNK[device.type] // len(self.weight))

    def forward(self, input: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        """Token ids give their embeddings, and hidden states their BF16 logits."""
        if input.is_floating_point():
            return super().forward(input, dtype=torch.bfloat16, **options)
        return _Embed.apply(self.weight, input, self.quantized_weight().expanded)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        return self(hidden, quantized=Quantized(hidden))

    def logprobs(
        self,
        hidden: Tensor,
        tokens: Tensor,
        temperature: float,
        chunk_tokens: int | None = None,
        cutoffs: Tensor | None = None,
        entropy_learns: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The tokens' log-probs, and the entropies, which have a gradient only if asked. Both passes go by chunks.

        `tokens` is [rows], or [rows, count] for several at each position, the sampled one first. With `cutoffs`
        [rows], each row's distribution is over the logits that reach its cut-off.
        """
        backend = self.backend_on(hidden.device)
        logits_are_shared = self.has_forward_hooks

        def score(span: slice, logits: Tensor) -> tuple[Tensor, ...]:
            own_cutoffs = None if cutoffs is None else cutoffs[span]
            return _LogProbs.apply(
                logits, tokens[span], own_cutoffs, temperature, backend, logits_are_shared, entropy_learns
            )

        logprobs, entropy = self._by_chunks(hidden, chunk_tokens or self.chunk_tokens(), score)
        return logprobs, entropy

    def logprobs_beside(
        self,
        teacher: TeacherRows,
        hidden: Tensor,
        tokens: Tensor,
        temperature: float,
        chunk_tokens: int,
        cutoffs: Tensor | None = None,
        entropy_learns: bool = False,
    ) -> list[Tensor]:
        """What logprobs() returns, and from the same logits each row's divergence from the teacher, uncut."""
        backend = self.backend_on(hidden.device)
        logits_are_shared = True

        def score(span: slice, logits: Tensor) -> tuple[Tensor, ...]:
            own_cutoffs = None if cutoffs is None else cutoffs[span]
            logprobs, entropy = _LogProbs.apply(
                logits, tokens[span], own_cutoffs, temperature, backend, logits_are_shared, entropy_learns
            )
            theirs = teacher._replace(hidden=teacher.hidden[span])
            return logprobs, entropy, divergence(logits, temperature, theirs)

        return self._by_chunks(hidden, chunk_tokens, score)

    def _by_chunks(
        self, hidden: Tensor, size: int, score: Callable[[slice, Tensor], tuple[Tensor, ...]]
    ) -> list[Tensor]:
        """Calls score(span, logits) for each `size` rows, and joins each of its results."""
        parts = []
        for index, rows in enumerate(hidden.split(size)):
            span = slice(index * size, (index + 1) * size)
            x = Activation(rows, Quantized(rows.detach()))
            # The last chunk's logits are kept, because the backward pass starts there.
            is_last = span.stop >= len(hidden)
            parts.append(self.feed(functools.partial(score, span), x, recompute=not is_last))
        return [torch.cat(columns) for columns in zip(*parts, strict=True)]


def cut_logits(logits: Tensor, cutoffs: Tensor) -> Tensor:
    """A copy with -inf below each row's cut-off. Logits that tie with it stay."""
    return logits.masked_fill(logits < cutoffs[:, None].to(logits.dtype), -torch.inf)


def logprobs_at(logits: Tensor, ids: Tensor, log_normalizer: Tensor, temperature: Temperature) -> Tensor:
    """FP32 log-probs of `ids` [rows, count]."""
    return logits.gather(1, ids).float() / by_row(temperature, logits).float() - log_normalizer[:, None]


def _gradient_for_several(
    logits: Tensor, ids: Tensor, log_normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    probabilities = logits.float().div_(temperature).sub_(log_normalizer[:, None]).exp_()
    total = probabilities.mul_(-gradient.sum(1, keepdim=True)).scatter_add_(1, ids, gradient)
    return total.div_(temperature).bfloat16()


def _gradient_with_entropy(
    logits: Tensor,
    ids: Tensor,
    log_normalizer: Tensor,
    gradient: Tensor,
    temperature: float,
    entropy: Tensor,
    of_entropy: Tensor,
) -> Tensor:
    """In the logits' place. The two gradients are added in FP32, since the entropy's may be below BF16's last bit."""
    ids, gradient = ids.reshape(len(ids), -1), gradient.reshape(len(ids), -1)
    for rows in row_pieces(logits):
        logprobs = (
            (logits[rows].float() / temperature).sub_(log_normalizer[rows, None]).clamp_(min=_LEAST_LOGPROB)
        )
        slope = (logprobs + entropy[rows, None]).mul_(-of_entropy[rows, None])
        slope.sub_(gradient[rows].sum(1, keepdim=True)).mul_(logprobs.exp_())
        logits[rows] = slope.scatter_add_(1, ids[rows], gradient[rows]).div_(temperature)
    return logits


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
        (tokens,) = ctx.saved_tensors
        ctx.weight.grad.index_add_(0, tokens, gradient.float())
        return None, None, None


class _LogProbs(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        cutoffs: Tensor | None,
        temperature: float,
        backend: Backend,
        logits_are_shared: bool,
        entropy_learns: bool,
    ) -> tuple[Tensor, Tensor]:
        sampled = tokens if tokens.dim() == 1 else tokens[:, 0].contiguous()
        kept = logits
        if cutoffs is not None:
            # The sampled token stays even if these logits are not the sampler's, so its log-prob is finite.
            cutoffs = torch.minimum(cutoffs, logits.gather(1, sampled[:, None])[:, 0])
            kept = cut_logits(logits, cutoffs)
        logprobs, log_normalizer, entropy = backend.score(kept, sampled, temperature)
        if tokens.dim() == 2:
            others = logprobs_at(kept, tokens[:, 1:], log_normalizer, temperature)
            logprobs = torch.cat([logprobs[:, None], others], dim=1)
        ctx.tokens = tokens
        ctx.cutoffs = cutoffs
        ctx.log_normalizer = log_normalizer
        ctx.temperature = temperature
        ctx.backend = backend
        ctx.logits_are_shared = logits_are_shared
        # Only the logits are saved, because feed() makes whatever is saved again.
        ctx.save_for_backward(logits)
        ctx.entropy = entropy.detach() if entropy_learns else None
        if not entropy_learns:
            ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        (logits,) = ctx.saved_tensors
        if ctx.cutoffs is not None:
            logits = cut_logits(logits, ctx.cutoffs)
        elif ctx.logits_are_shared:
            # The gradient may take the logits' place.
            logits = logits.clone()
        arguments = (logits, ctx.tokens, ctx.log_normalizer, gradient, ctx.temperature)
        if ctx.entropy is not None:
            logits_gradient = _gradient_with_entropy(*arguments, ctx.entropy, of_entropy)
        elif ctx.tokens.dim() == 1:
            logits_gradient = ctx.backend.logits_gradient(*arguments)
        else:
            logits_gradient = _gradient_for_several(*arguments)
        return logits_gradient, None, None, None, None, None, None
