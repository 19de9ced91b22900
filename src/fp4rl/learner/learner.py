"""Scores responses in micro-batches and accumulates a loss's gradient."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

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
from fp4rl.response import Response

_LEAST_TRUSTED_SHARE = 0.4
_STARVED_TOKENS = 1024
_STARVED = (
    f"GPU memory is so short that micro-batches hold under {_STARVED_TOKENS:,} tokens, which makes updates many "
    "times slower. Stop other programs on the card, or use --lora-rank"
)

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the indices [b] of some whole responses and their log-probs [b, t]; returns their part of the loss.

If the responses hold the sampler's top tokens, the log-probs are [b, t, 1 + count], the sampled token's first.
"""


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
        self.model, self.temperature = model, temperature
        self._trusted_share = 1.0
        """The share of the estimated room that is used. It shrinks when the estimate proves wrong."""
        self.micro_batch_tokens, self.replay_routes = micro_batch_tokens, replay_routes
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
    ) -> Scores:
        """Score every response. With `loss`, add to .grad the gradient of those that `learns` marks, or of all."""
        if self.replay_routes and any(response.routes is None for response in responses):
            raise UsageError(
                "routing replay needs the sampler's routes. Create the Sampler with record_routes=True."
            )
        learns = [loss is not None] * len(responses) if learns is None or loss is None else learns
        is_fresh = all(parameter.grad is None for parameter in self.model.parameters())
        can_start_over = self.retries and self.micro_batch_tokens is None and is_fresh
        while True:
            try:
                return self._run_once(responses, loss, learns, teacher)
            except torch.OutOfMemoryError:
                if not can_start_over or self._trusted_share <= _LEAST_TRUSTED_SHARE:
                    raise
            self.model.zero_grad()
            self._trusted_share *= 0.75
            warnings.warn(
                "out of GPU memory: starting this update over with smaller micro-batches", stacklevel=2
            )

    def _run_once(
        self,
        responses: Sequence[Response],
        loss: LossFunction | None,
        learns: Sequence[bool],
        teacher: Teacher | None,
    ) -> Scores:
        model, shape = self.model, (len(responses), max((r.sampled_count for r in responses), default=0))
        zeros = torch.zeros(shape, device=model.device)
        scores = Scores(
            zeros, zeros.clone(), zeros.new_zeros(()), divergence=None if teacher is None else zeros.clone()
        )
        for learning in (False, True):
            indices = [
                index
                for index, flag in enumerate(learns)
                if flag == learning and responses[index].sampled_count
            ]
            with torch.set_grad_enabled(learning):
                self._run_some(responses, indices, loss if learning else None, teacher, scores)
        return scores

    def _run_some(
        self,
        responses: Sequence[Response],
        indices: Sequence[int],
        loss: LossFunction | None,
        teacher: Teacher | None,
        scores: Scores,
    ) -> None:
        model, choice = self.model, self.recompute
        estimated = tokens_that_fit(model, 0 if loss is None else self.gradient_bytes())
        fitting = {kind: int(tokens * self._trusted_share) for kind, tokens in estimated.items()}
        budget = self.micro_batch_tokens or (
            default_budget(model, fitting) if choice == "auto" else fitting[choice]
        )
        planned = plan_micro_batches(responses, indices, budget)
        if self.micro_batch_tokens is None and budget < _STARVED_TOKENS and len(planned) > 1:
            warnings.warn(_STARVED, stacklevel=1)
        for families in planned:
            batch = build_micro_batch(
                responses,
                families,
                model.backend.row_multiple,
                self._chunk_tokens(teacher is not None),
                model.device,
            )
            rows = batch.layout.rows - batch.layout.padding
            recompute = (
                "none" if loss is None else least_recompute(rows, fitting) if choice == "auto" else choice
            )
            self._run_micro_batch(batch, loss, teacher, recompute, scores)

    def _chunk_tokens(self, has_teacher: bool) -> int:
        """Beside a teacher, its logits and two gradients share the room that one set of logits has."""
        alone = self.model.head.chunk_tokens()
        return max(alone // 4 // 128, 1) * 128 if has_teacher else alone

    def _run_micro_batch(
        self,
        batch: MicroBatch,
        loss: LossFunction | None,
        teacher: Teacher | None,
        recompute: Recompute,
        scores: Scores,
    ) -> None:
        model, routes = self.model, Routes()
        if self.replay_routes and batch.routes is not None and model.config.experts:
            routes.forced = dict(zip(sorted(model.config.experts.layers), batch.routes, strict=True))
        # First, so that its temporaries are gone before the activations pile up.
        taught = None if teacher is None else teacher.rows(batch, self.temperature)
        hidden = model(batch.inputs, Pass(batch.layout, routes=routes, recompute=recompute))
        gradient = None if loss is None else torch.zeros_like(hidden)
        for chunk in batch.chunks:
            rows = hidden.detach().index_select(0, chunk.rows).requires_grad_(loss is not None)
            logprobs, divergence = self._score(rows, chunk, taught, scores)
            if loss is not None and gradient is not None:
                part = loss(chunk.indices, logprobs)
                if teacher is not None and teacher.loss is not None and divergence is not None:
                    part = part + teacher.loss(chunk.indices, divergence)
                part.backward()
                scores.loss += part.detach()
                assert rows.grad is not None
                gradient.index_copy_(0, chunk.rows[: len(chunk.places)], rows.grad[: len(chunk.places)])
        if gradient is not None and hidden.requires_grad:
            hidden.backward(gradient)
        scores.micro_batches += 1
        if batch.routes is not None:
            sampled = torch.cat([chunk.rows[: len(chunk.places)] for chunk in batch.chunks])
            ours, theirs = (
                chosen[sampled].sort().values for chosen in (routes.stacked(), batch.routes.transpose(0, 1))
            )
            flipped = (ours != theirs).any(-1).sum(0)
            scores.flipped = flipped if scores.flipped is None else scores.flipped + flipped

    def _score(
        self, rows: Tensor, chunk: Chunk, taught: TeacherRows | None, scores: Scores
    ) -> tuple[Tensor, Tensor | None]:
        head, temperature = self.model.head, self.model.effective_temperature(self.temperature)
        if taught is None:
            flat = list(head.logprobs(rows, chunk.targets, temperature))
        else:
            theirs = taught._replace(hidden=taught.hidden.index_select(0, chunk.rows))
            flat = head.logprobs_beside(theirs, rows, chunk.targets, temperature, self._chunk_tokens(True))
        size = len(chunk.indices) * chunk.longest
        placed = (
            v.new_zeros(size, *v.shape[1:]).index_copy(0, chunk.places, v[: len(chunk.places)]) for v in flat
        )
        logprobs, entropy, *divergence = (values.unflatten(0, (-1, chunk.longest)) for values in placed)
        scores.logprobs[chunk.indices, : chunk.longest] = (
            logprobs if logprobs.dim() == 2 else logprobs[..., 0]
        ).detach()
        scores.entropy[chunk.indices, : chunk.longest] = entropy
        if scores.divergence is None:
            return logprobs, None
        scores.divergence[chunk.indices, : chunk.longest] = divergence[0].detach()
        return logprobs, divergence[0]
