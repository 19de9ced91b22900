"""Scores responses in micro-batches and accumulates a loss's gradient."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require_choice
from fp4rl.learner.memory import (
    RecomputeChoice,
    default_budget,
    least_recompute,
    missing_gradient_bytes,
    tokens_that_fit,
)
from fp4rl.learner.packing import Chunk, MicroBatch, build_micro_batch, plan_micro_batches
from fp4rl.learner.teacher import Teacher
from fp4rl.models import Decoder, Pass, Recompute, Routes
from fp4rl.nn.divergence import TeacherRows
from fp4rl.nn.vocabulary import round_chunk_tokens
from fp4rl.response import Response

_LEAST_TRUSTED_SHARE = 0.4
_STARVED_TOKENS = 1024
_STARVED = (
    f"GPU memory is so short that micro-batches hold under {_STARVED_TOKENS:,} tokens, which makes updates many "
    "times slower. Stop other programs on the card, or use --lora-rank"
)
_STARTING_OVER = "out of GPU memory: starting this update over with smaller micro-batches"

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the indices [b] of some whole responses and their log-probs [b, t]; returns their part of the loss.

If the responses hold the sampler's top tokens, the log-probs are [b, t, 1 + count], the sampled token's first.
"""


class _Terms(NamedTuple):
    """Of a loss. Without the first, responses are only scored."""

    loss: LossFunction | None
    entropy_loss: LossFunction | None
    teacher: Teacher | None


@dataclass
class Scores:
    logprobs: Tensor
    """FP32 [responses, longest], zero past a response's end: the very numbers that the loss differentiated.

    A dialogue's row holds its sampled tokens alone, one turn's straight after another's.
    """
    entropy: Tensor
    loss: Tensor
    micro_batches: int = 0
    flipped: Tensor | None = None
    """For each expert layer, the number of tokens whose set of experts differs from the sampler's."""
    divergence: Tensor | None = None
    """Each token's KL to the teacher, if there is one. Shaped like `logprobs`."""

    def flip_rates(self, tokens: int) -> dict[str, Any]:
        if self.flipped is None:
            return {}
        by_layer = (self.flipped / tokens).tolist()
        return {"routing_flip_rate": sum(by_layer) / len(by_layer), "routing_flip_rate_by_layer": by_layer}


class Learner:
    def __init__(
        self,
        model: Decoder,
        temperature: float = 1.0,
        micro_batch_tokens: int | None = None,
        recompute: RecomputeChoice = "auto",
        replay_routes: bool = False,
    ) -> None:
        """By default a micro-batch is as large as fits, and recomputes as little as it must."""
        require_choice("recompute", recompute, get_args(RecomputeChoice))
        if replay_routes and model.config.experts is None:
            raise UsageError("routing_replay is true, but the model has no experts. Remove --routing-replay.")
        self.model = model
        self.temperature = temperature
        self._trusted_share = 1.0
        """The share of the estimated room that is used. It shrinks when the estimate proves wrong."""
        self.micro_batch_tokens = micro_batch_tokens
        self.replay_routes = replay_routes
        self.recompute: RecomputeChoice = recompute
        self.retries = True
        """Whether running out of memory starts an update over. It cannot if gradients have already been sent."""
        self.gradient_bytes: Callable[[], int] = lambda: missing_gradient_bytes(model.parameters())
        """What gradients will take beside a micro-batch, beyond what they hold now."""

    def run(
        self,
        responses: Sequence[Response],
        loss: LossFunction | None = None,
        learns: Sequence[bool] | None = None,
        teacher: Teacher | None = None,
        entropy_loss: LossFunction | None = None,
    ) -> Scores:
        """Score every response. With `loss`, add to .grad the gradient of those that `learns` marks, or of all.

        `entropy_loss` gets the tokens' entropies in place of their log-probs, and is added to `loss`.
        """
        if self.replay_routes and any(response.routes is None for response in responses):
            raise UsageError(
                "routing replay needs the sampler's routes. Create the Sampler with record_routes=True."
            )
        if loss is None:
            learns = [False] * len(responses)
        elif learns is None:
            learns = [True] * len(responses)
        is_fresh = all(parameter.grad is None for parameter in self.model.parameters())
        can_start_over = self.retries and self.micro_batch_tokens is None and is_fresh
        while True:
            try:
                return self._run_once(responses, learns, _Terms(loss, entropy_loss, teacher))
            except torch.OutOfMemoryError:
                if not can_start_over or self._trusted_share <= _LEAST_TRUSTED_SHARE:
                    raise
            self.model.zero_grad()
            self._trusted_share *= 0.75
            warnings.warn(_STARTING_OVER, stacklevel=2)

    def _run_once(self, responses: Sequence[Response], learns: Sequence[bool], terms: _Terms) -> Scores:
        longest = max((response.sampled_count for response in responses), default=0)
        zeros = torch.zeros(len(responses), longest, device=self.model.device)
        scores = Scores(logprobs=zeros, entropy=zeros.clone(), loss=zeros.new_zeros(()))
        if terms.teacher is not None:
            scores.divergence = zeros.clone()
        only_scored = []
        learned = []
        for index, is_learned in enumerate(learns):
            if not responses[index].sampled_count:
                continue
            if is_learned:
                learned.append(index)
            else:
                only_scored.append(index)
        with torch.no_grad():
            self._run_some(responses, only_scored, _Terms(None, None, terms.teacher), scores)
        with torch.enable_grad():
            self._run_some(responses, learned, terms, scores)
        return scores

    def _run_some(
        self, responses: Sequence[Response], indices: Sequence[int], terms: _Terms, scores: Scores
    ) -> None:
        model = self.model
        gradient_bytes = 0 if terms.loss is None else self.gradient_bytes()
        estimated = tokens_that_fit(model, gradient_bytes)
        fitting = {kind: int(tokens * self._trusted_share) for kind, tokens in estimated.items()}
        budget = self._budget(fitting)
        planned = plan_micro_batches(responses, indices, budget)
        if self.micro_batch_tokens is None and budget < _STARVED_TOKENS and len(planned) > 1:
            warnings.warn(_STARVED, stacklevel=1)
        is_cut = any(responses[index].cutoffs is not None for index in indices)
        for groups in planned:
            chunk_tokens = self._chunk_tokens(copies_logits=is_cut or terms.teacher is not None)
            batch = build_micro_batch(
                responses, groups, model.backend.row_multiple, chunk_tokens, model.device
            )
            recompute = "none" if terms.loss is None else self._recompute_for(batch, fitting)
            self._run_micro_batch(batch, terms, recompute, scores)

    def _budget(self, fitting: dict[Recompute, int]) -> int:
        """A micro-batch's most tokens. `fitting` says how many fit with each kind of recomputation."""
        if self.micro_batch_tokens:
            return self.micro_batch_tokens
        if self.recompute == "auto":
            return default_budget(self.model, fitting)
        return fitting[self.recompute]

    def _recompute_for(self, batch: MicroBatch, fitting: dict[Recompute, int]) -> Recompute:
        if self.recompute == "auto":
            return least_recompute(batch.layout.rows - batch.layout.padding, fitting)
        return self.recompute

    def _chunk_tokens(self, copies_logits: bool) -> int:
        alone = self.model.head.chunk_tokens()
        if not copies_logits:
            return alone
        # A teacher's logits and two gradients, or a cut copy and its mask, share the room that one set of logits has.
        return round_chunk_tokens(alone // 4)

    def _run_micro_batch(
        self, batch: MicroBatch, terms: _Terms, recompute: Recompute, scores: Scores
    ) -> None:
        loss, entropy_loss, teacher = terms
        model = self.model
        routes = Routes()
        if self.replay_routes and batch.routes is not None and model.config.experts:
            routes.forced = dict(zip(sorted(model.config.experts.layers), batch.routes, strict=True))
        # First, so that its temporaries are gone before the activations pile up.
        teacher_rows = None if teacher is None else teacher.rows(batch, self.temperature)
        hidden = model(batch.inputs, Pass(batch.layout, routes=routes, recompute=recompute))
        if loss is None:
            for chunk in batch.chunks:
                self._score(hidden.index_select(0, chunk.rows), chunk, teacher_rows, scores)
        else:
            # The head is differentiated chunk by chunk, and the layers below it once.
            gradient = torch.zeros_like(hidden)
            for chunk in batch.chunks:
                rows = hidden.detach().index_select(0, chunk.rows).requires_grad_()
                logprobs, entropy, divergence = self._score(
                    rows, chunk, teacher_rows, scores, entropy_learns=entropy_loss is not None
                )
                part = loss(chunk.indices, logprobs)
                if entropy_loss is not None:
                    part = part + entropy_loss(chunk.indices, entropy)
                if teacher is not None and teacher.loss is not None and divergence is not None:
                    part = part + teacher.loss(chunk.indices, divergence)
                part.backward()
                scores.loss += part.detach()
                assert rows.grad is not None
                gradient.index_copy_(0, chunk.unpadded(chunk.rows), chunk.unpadded(rows.grad))
            if hidden.requires_grad:
                hidden.backward(gradient)
        scores.micro_batches += 1
        if batch.routes is not None:
            flipped = _flipped_tokens(routes.stacked(), batch.routes.transpose(0, 1), batch.chunks)
            scores.flipped = flipped if scores.flipped is None else scores.flipped + flipped

    def _score(
        self,
        rows: Tensor,
        chunk: Chunk,
        teacher_rows: TeacherRows | None,
        scores: Scores,
        entropy_learns: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Writes the chunk's part of `scores`. Returns its log-probs, entropies and divergences, undetached."""
        head = self.model.head
        temperature = self.model.effective_temperature(self.temperature)
        divergence = None
        chunk_tokens = self._chunk_tokens(copies_logits=chunk.cutoffs is not None or teacher_rows is not None)
        arguments = (rows, chunk.targets, temperature, chunk_tokens, chunk.cutoffs, entropy_learns)
        if teacher_rows is None:
            logprobs, entropy = head.logprobs(*arguments)
        else:
            theirs = teacher_rows._replace(hidden=teacher_rows.hidden.index_select(0, chunk.rows))
            logprobs, entropy, divergence = head.logprobs_beside(theirs, *arguments)
        logprobs = chunk.by_response(logprobs)
        of_sampled = logprobs if logprobs.dim() == 2 else logprobs[..., 0]
        scores.logprobs[chunk.indices, : chunk.longest] = of_sampled.detach()
        entropy = chunk.by_response(entropy)
        scores.entropy[chunk.indices, : chunk.longest] = entropy.detach()
        if divergence is not None:
            assert scores.divergence is not None
            divergence = chunk.by_response(divergence)
            scores.divergence[chunk.indices, : chunk.longest] = divergence.detach()
        return logprobs, entropy, divergence


def _flipped_tokens(ours: Tensor, theirs: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    """For each expert layer, how many sampled tokens have different experts. Both are [rows, layers, top_k]."""
    sampled = torch.cat([chunk.unpadded(chunk.rows) for chunk in chunks])
    our_experts = ours[sampled].sort().values
    their_experts = theirs[sampled].sort().values
    return (our_experts != their_experts).any(-1).sum(0)
