"""The three parts of a step that use the model: rollout, update and sync."""

import contextlib
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp4rl.backends.layout import to_device
from fp4rl.learner import Learner, Scores
from fp4rl.models import Decoder
from fp4rl.objectives import Tokens, Totals, loss_metrics, policy_loss
from fp4rl.runs import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.train.config import TrainConfig
from fp4rl.train.optimizer import Optimizer


@contextlib.contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Stochastic rounding draws from torch's CPU generator. Seeded like this, it has no state to save."""
    with torch.random.fork_rng(devices=[]):
        digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
        yield


@dataclass
class Update:
    metrics: dict[str, Any]
    tokens: Tokens
    """Every sampled token with the learner's log-prob before the update, masked from the loss or not."""
    had_signal: bool
    was_finite: bool


class Engine:
    def __init__(self, model: Decoder, config: TrainConfig, stop_ids: tuple[int, ...]) -> None:
        self.model, self.config = model, config
        sampler_recipe = config.recipes()[1]
        self.sampler_model = (
            model if sampler_recipe == model.recipe else model.twin(sampler_recipe, storage=config.weights)
        )
        routes_can_differ = not config.exact or self.sampler_model is not model
        batch = min(
            config.max_batch, max(config.prompts_per_step * config.group_size, 256 if config.eval_data else 1)
        )
        self.sampler = Sampler(
            self.sampler_model, batch, config.cache_tokens, routes_can_differ or config.routing_replay
        )
        self.sampling = Sampling(config.max_new_tokens, stop_ids, config.temperature)
        self.learner = Learner(
            model, config.temperature, config.micro_batch_tokens, config.recompute, config.routing_replay
        )
        self.optimizer = Optimizer(model, config)

    def rollout(
        self, prompts: Sequence[tuple[int, ...]], step: int, seen: Counter[tuple[int, ...]] | None = None
    ) -> list[Response]:
        requests = group_requests(prompts, self.config.group_size, self.config.seed, step, seen)
        with seeded(self.config.seed, step, "rollout"):
            return self.sampler.generate(requests, self.sampling)

    def update(self, responses: Sequence[Response], advantages: Tensor, step: int) -> Update:
        """Learn from one rollout. Call sync() afterwards."""
        batch = _Batch(responses, advantages, self.config, self.model.device)
        shares = batch.shares()
        with seeded(self.config.seed, step, "update"):
            first = self._accumulate(batch, range(len(responses)), shares[0], None)
            outcomes = [self._apply(first, step)]
            for share in shares[1:]:
                self.model.sync()
                outcomes.append(self._apply(self._accumulate(batch, share, share, first.logprobs), step))
        tokens = Tokens.of(first.logprobs, batch.sampler_logprobs, batch.advantages, batch.sampled)
        losses, norms = zip(*outcomes, strict=True)
        count = sum(map(len, responses))
        metrics: dict[str, Any] = loss_metrics(tokens) | {
            "loss": sum(losses) / len(losses),
            "grad_norm": sum(norms) / len(norms),
            "entropy": float(first.entropy.sum()) / count,
            "micro_batches": first.micro_batches,
        }
        if first.flipped is not None:
            by_layer = (first.flipped / count).tolist()
            metrics |= {
                "routing_flip_rate": sum(by_layer) / len(by_layer),
                "routing_flip_rate_by_layer": by_layer,
            }
        return Update(metrics, tokens, any(batch.has_signal), all(map(math.isfinite, losses + norms)))

    def _accumulate(
        self, batch: "_Batch", scored: range, learned: range, old_logprobs: Tensor | None
    ) -> Scores:
        totals = Totals.of(batch.mask[learned.start : learned.stop])

        def loss(indices: Tensor, logprobs: Tensor) -> Tensor:
            rows = indices + scored.start
            at = (rows, slice(logprobs.shape[1]))
            old = None if old_logprobs is None else old_logprobs[at]
            tokens = Tokens.of(
                logprobs, batch.sampler_logprobs[at], batch.advantages[rows], batch.mask[at], old
            )
            return policy_loss(tokens, self.config, totals)

        # A response without signal has a zero gradient: it is scored, for its gap, but not differentiated.
        learns = [index in learned and batch.has_signal[index] for index in scored]
        return self.learner.run([batch.responses[index] for index in scored], loss, learns)

    def _apply(self, scores: Scores, step: int) -> tuple[float, float]:
        """Returns the loss and the gradient's norm. Weights move only if both are finite."""
        if all(parameter.grad is None for parameter in self.model.parameters()):
            return 0.0, 0.0
        norm = self.optimizer.gradient_norm()
        outcome = float(scores.loss), float(norm)
        if all(map(math.isfinite, outcome)):
            self.optimizer.step(norm, step)
        self.optimizer.discard_gradients()
        return outcome

    def sync(self, step: int) -> float:
        """Returns the share of the sampler's FP4 codes that changed."""
        with seeded(self.config.seed, step, "sync"):
            changed = [model.sync() for model in dict.fromkeys([self.sampler_model, self.model])]
        self.sampler_model.version = self.model.version = step
        return float(changed[0])


class _Batch:
    """A rollout as padded tensors on the device."""

    def __init__(
        self, responses: Sequence[Response], advantages: Tensor, config: TrainConfig, device: torch.device
    ) -> None:
        self.responses, self.config = responses, config
        lengths = np.array([len(response) for response in responses])
        sampled = np.arange(lengths.max()) < lengths[:, None]
        logprobs = np.zeros(sampled.shape, dtype=np.float32)
        logprobs[sampled] = np.concatenate([response.sampler_logprobs for response in responses])
        counted = np.array([response.finished or not config.mask_truncated for response in responses])
        self.has_signal: list[bool] = (counted & (advantages != 0).numpy()).tolist()
        arrays = (logprobs, sampled, sampled & counted[:, None])
        self.sampler_logprobs, self.sampled, self.mask = (
            to_device(torch.from_numpy(array), device) for array in arrays
        )
        self.advantages = to_device(advantages, device)

    def shares(self) -> list[range]:
        """Whole groups for each of the rollout's updates."""
        size, groups = self.config.group_size, -(-len(self.responses) // self.config.group_size)
        count = min(self.config.updates_per_rollout, groups)
        ends = [min(groups * part // count * size, len(self.responses)) for part in range(count + 1)]
        return [range(start, end) for start, end in itertools.pairwise(ends)]
