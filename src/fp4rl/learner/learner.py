"""Scores responses in micro-batches and accumulates a loss's gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.learner.memory import tokens_that_fit
from fp4rl.learner.packing import MicroBatch, build_micro_batch, plan_micro_batches
from fp4rl.models import Decoder, Pass, Routes
from fp4rl.runs import Response

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the indices [b] of a micro-batch's responses and their log-probs [b, t]; returns its part of the loss."""


@dataclass
class Scores:
    logprobs: Tensor
    """FP32 [responses, longest], zero past a response's end: the very numbers that the loss differentiated."""
    entropy: Tensor
    loss: Tensor
    micro_batches: int = 0
    flipped: Tensor | None = None
    """For each expert layer, the number of tokens whose set of experts differs from the sampler's."""


class Learner:
    def __init__(
        self,
        model: Decoder,
        temperature: float = 1.0,
        micro_batch_tokens: int | None = None,
        recompute: bool | None = None,
        replay_routes: bool = False,
    ) -> None:
        """By default a micro-batch is as large as fits, and layers are recomputed only if one does not fit."""
        if replay_routes and model.config.experts is None:
            raise UsageError("routing_replay is true, but the model has no experts. Remove --routing-replay.")
        self.model, self.temperature = model, temperature
        self.micro_batch_tokens, self.recompute, self.replay_routes = (
            micro_batch_tokens,
            recompute,
            replay_routes,
        )

    def run(
        self,
        responses: Sequence[Response],
        loss: LossFunction | None = None,
        learns: Sequence[bool] | None = None,
    ) -> Scores:
        """Score every response. With `loss`, add to .grad the gradient of those that `learns` marks (all by default)."""
        if self.replay_routes and any(response.routes is None for response in responses):
            raise UsageError(
                "routing replay needs the sampler's routes. Create the Sampler with record_routes=True."
            )
        shape, device = (len(responses), max(map(len, responses), default=0)), self.model.device
        scores = Scores(*(torch.zeros(size, device=device) for size in (shape, shape, ())))
        learns = [loss is not None] * len(responses) if learns is None or loss is None else learns
        for learning in (False, True):
            indices = [
                index for index, flag in enumerate(learns) if flag == learning and len(responses[index])
            ]
            if indices:
                with torch.set_grad_enabled(learning):
                    self._run_all(responses, indices, loss if learning else None, scores)
        return scores

    def _run_all(
        self, responses: Sequence[Response], indices: Sequence[int], loss: LossFunction | None, scores: Scores
    ) -> None:
        model = self.model
        stored = tokens_that_fit(model, recompute=False)
        budget = self.micro_batch_tokens or (tokens_that_fit(model, True) if self.recompute else stored)
        for families in plan_micro_batches(responses, indices, budget):
            batch = build_micro_batch(responses, families, model.backend.row_multiple, model.device)
            recompute = batch.layout.rows > stored if self.recompute is None else self.recompute
            logprobs = self._score(batch, recompute and loss is not None, scores)
            scores.micro_batches += 1
            if loss is not None:
                part = loss(batch.indices, logprobs)
                part.backward()
                scores.loss += part.detach()

    def _score(self, batch: MicroBatch, recompute: bool, scores: Scores) -> Tensor:
        model, routes = self.model, Routes()
        if self.replay_routes and batch.routes is not None and model.config.experts:
            routes.forced = dict(zip(sorted(model.config.experts.layers), batch.routes, strict=True))
        hidden = model(batch.inputs, Pass(batch.layout, routes=routes), recompute).index_select(
            0, batch.scored_rows
        )
        flat = model.head.logprobs(hidden, batch.targets, model.effective_temperature(self.temperature))
        real = len(batch.places)
        logprobs, entropy = (
            values.new_zeros(len(batch.indices) * batch.longest)
            .index_copy(0, batch.places, values[:real])
            .view(-1, batch.longest)
            for values in flat
        )
        scores.logprobs[batch.indices, : batch.longest] = logprobs.detach()
        scores.entropy[batch.indices, : batch.longest] = entropy
        if batch.routes is not None:
            ours, theirs = (
                chosen[batch.scored_rows[:real]].sort().values
                for chosen in (routes.stacked(), batch.routes.transpose(0, 1))
            )
            flipped = (ours != theirs).any(-1).sum(0)
            scores.flipped = flipped if scores.flipped is None else scores.flipped + flipped
        return logprobs
