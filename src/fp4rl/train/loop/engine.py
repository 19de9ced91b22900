"""One RL step: rollout, update and sync. The trainer, the benchmark and the profiler all run this one."""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.layout import to_device
from fp4rl.errors import require_setting
from fp4rl.learner import Learner, Recording, Scores, Teacher
from fp4rl.models import Decoder
from fp4rl.objectives import Tokens, Totals, loss_metrics, policy_loss
from fp4rl.objectives.corrections import reference_kl
from fp4rl.objectives.loss import reduced_within
from fp4rl.objectives.triage import GateCalibration, Ramp
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import Optimizer
from fp4rl.policy.ranks.shared_sampler import SharedSampler
from fp4rl.policy.ranks.world import World
from fp4rl.policy.static_scales import StaticScales
from fp4rl.response import Response
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.train.config import TrainConfig
from fp4rl.train.loop.batch import Batch, Sample


@contextlib.contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Stochastic rounding draws from torch's CPU generator. Seeded like this, it has no state to save."""
    with torch.random.fork_rng(devices=[]):
        digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest, "little"))
        yield


Generate = Callable[[int, Clock], tuple[Sequence[Sample], dict[str, Any]]]
"""Takes the step's number and its clock, and returns the samples to learn from with metrics about them."""

Loss = Callable[[Tensor, Tokens, Totals], Tensor]
"""Takes some responses' indices in the rollout, their tokens and the update's denominators. Returns their part."""


@dataclass
class Update:
    metrics: dict[str, Any]
    tokens: Tokens
    """Every sampled token with the learner's log-prob before the update, masked from the loss or not."""
    had_signal: bool
    was_finite: bool
    applied: int = 0
    """How many of the rollout's updates moved the weights."""


class Step(NamedTuple):
    samples: Sequence[Sample]
    update: Update
    metrics: dict[str, Any]


class Engine:
    def __init__(
        self,
        model: Decoder | MasterWeights,
        config: TrainConfig,
        stop_ids: tuple[int, ...],
        world: World | None = None,
        reference: Decoder | None = None,
        teacher: Decoder | Recording | None = None,
    ) -> None:
        """`reference` is the starting model, for a KL penalty. `teacher` is the model that `config` names."""
        require_setting(
            config, "teacher", bool(config.teacher) == (teacher is not None), "match the engine's"
        )
        if isinstance(model, Decoder):
            model = MasterWeights.sampling_in(config.recipes()[1], model, config.weights)
        self.masters, self.config, self.teacher = model, config, teacher
        self.model, self.sampler_model = model.model, model.sampler_model
        self.world = world or World(self.model.device)
        routes_can_differ = not config.exact or self.sampler_model is not self.model
        responses = max(config.prompts_per_step * config.group_size, 256 if config.eval_data else 1)
        self.sampler = Sampler(
            self.sampler_model,
            min(config.max_batch, responses),
            config.cache_tokens,
            record_routes=routes_can_differ or config.routing_replay,
            top_tokens=config.centering_tokens if config.correction == "score-centering" else 0,
        )
        self.generator = SharedSampler(self.sampler, self.world, config.group_size)
        self.sampling = Sampling(config.max_new_tokens, stop_ids, config.temperature)
        self.learner = Learner(
            self.model, config.temperature, config.micro_batch_tokens, config.recompute, config.routing_replay
        )
        self.learner.retries = not self.world.is_distributed
        self.learner.gradient_bytes = self.masters.gradient_bytes
        self.reference = (
            None if reference is None else Learner(reference, config.temperature, config.micro_batch_tokens)
        )
        self.optimizer = Optimizer(self.model, config, self.masters.parameters, config.steps)
        self.calibration = GateCalibration()
        followers = [] if reference is None else [reference]
        self.scales = StaticScales(self.model, self.world, followers) if config.static_scales else None

    def step(self, step: int, generate: Generate, loss: Loss | None = None) -> Step:
        """Without `loss`, it is the settings' own. Another one is also given the responses with no advantage."""
        clock = Clock(self.model.device)
        self.world.sent.clear()
        samples, metrics = generate(step, clock)
        with clock.phase("update"):
            advantages = torch.tensor([sample.advantage for sample in samples])
            update = self.update([sample.response for sample in samples], advantages, step, loss)
        with clock.phase("sync"):
            changed = self.sync(step)
        metrics = metrics | update.metrics | {"codes_changed_share": changed} | clock.times()
        metrics |= self.scales.metrics if self.scales else {}
        metrics |= {f"bytes_{purpose}": count for purpose, count in self.world.sent.items()}
        return Step(samples, update, metrics | {"peak_memory_gib": peak_memory_gib(self.model.device)})

    def rollout(
        self, prompts: Sequence[tuple[int, ...]], step: int, seen: Counter[tuple[int, ...]] | None = None
    ) -> list[Response]:
        if self.scales:
            self.scales.start(prompts)
        requests = group_requests(prompts, self.config.group_size, self.config.seed, step, seen)
        with seeded(self.config.seed, step, "rollout"):
            return self.generator.generate(requests, self.sampling)

    def update(
        self, responses: Sequence[Response], advantages: Tensor, step: int, loss: Loss | None = None
    ) -> Update:
        """Learn from one rollout. Call sync() afterwards."""
        config, everything = self.config, range(len(responses))
        batch = Batch(responses, advantages, config, self.model.device)
        if loss is not None:
            batch.has_gradient = batch.mask.any(1).tolist()
        shares, updates_before = batch.shares(), self.optimizer.updates
        ramp = self.calibration.ramp(config.calibrate_gate) if config.calibrate_gate else None
        with seeded(config.seed, step, "update"):
            if self.reference:
                scores = self.reference.run([responses[index] for index in batch.own(everything)])
                batch.reference_logprobs = self._pooled(scores, batch).logprobs
            first = self._pooled(self._accumulate(batch, everything, shares[0], None, ramp, loss), batch)
            outcomes = [self._apply(first.loss, step)]
            for share in shares[1:]:
                self.masters.sync(learner_only=True)
                later = self._accumulate(batch, share, share, first.logprobs, ramp, loss)
                outcomes.append(self._apply(later.loss, step))
        tokens = Tokens.of(first.logprobs, batch.sampler_logprobs, batch.advantages, batch.sampled)
        losses, norms = zip(*outcomes, strict=True)
        count, clock = sum(response.sampled_count for response in responses), Clock(self.model.device)
        metrics: dict[str, Any] = loss_metrics(tokens, config, ramp) | first.flip_rates(count)
        metrics |= {
            "time_statistics": clock.times()["time_step"],
            "loss": sum(losses) / len(losses),
            "grad_norm": sum(norms) / len(norms),
            "entropy": float(first.entropy.sum()) / count,
            "micro_batches": first.micro_batches,
        }
        if first.divergence is not None:
            metrics["kl_to_teacher"] = float(first.divergence.sum()) / count
        if batch.reference_logprobs is not None:
            metrics["kl_to_start"] = float(reference_kl(tokens, batch.reference_logprobs).sum()) / count
        if config.calibrate_gate:
            self.calibration = self.calibration.observed(tokens, config.calibrate_gate)
        was_finite = all(map(math.isfinite, losses + norms))
        return Update(
            metrics, tokens, any(batch.has_gradient), was_finite, self.optimizer.updates - updates_before
        )

    def _pooled(self, own: Scores, batch: Batch) -> Scores:
        """All ranks' scores of the whole rollout. The loss stays this rank's part."""
        if not self.world.is_distributed:
            return own
        scored = [part for part in (own.logprobs, own.entropy, own.divergence) if part is not None]
        placed = own.logprobs.new_zeros(len(scored), *batch.sampled.shape)
        rows = batch.own(range(len(batch.responses)))
        placed[:, rows, : own.logprobs.shape[1]] = torch.stack(scored)
        logprobs, entropy, *divergence = self.world.sum(placed, "scores")
        counts = self.world.each(
            lambda: (own.micro_batches, None if own.flipped is None else own.flipped.tolist())
        )
        flips = [flipped for _, flipped in counts if flipped is not None]
        flipped = torch.tensor(flips).sum(0) if flips else None
        return Scores(logprobs, entropy, own.loss, sum(count for count, _ in counts), flipped, *divergence)

    def _accumulate(
        self,
        batch: Batch,
        scored: range,
        learned: range,
        old: Tensor | None,
        ramp: Ramp | None,
        loss: Loss | None,
    ) -> Scores:
        totals, own = Totals.of(batch.mask[learned.start : learned.stop]), batch.own(scored)
        own_rows = to_device(torch.tensor(own, dtype=torch.int64), self.model.device)

        def part(indices: Tensor, logprobs: Tensor) -> Tensor:
            rows, top = own_rows[indices], None
            at = (rows, slice(logprobs.shape[1]))
            if logprobs.dim() == 3:
                logprobs, top = logprobs[..., 0], (logprobs[..., 1:], batch.sampler_top_logprobs(rows))
            before, reference = (
                None if held is None else held[at] for held in (old, batch.reference_logprobs)
            )
            tokens = Tokens.of(
                logprobs, batch.sampler_logprobs[at], batch.advantages[rows], batch.mask[at], before
            )
            if loss is not None:
                return loss(rows, tokens, totals)
            return policy_loss(
                tokens, self.config, totals, ramp=ramp, top_logprobs=top, reference_logprobs=reference
            )

        def taught(indices: Tensor, divergence: Tensor) -> Tensor:
            mask = batch.mask[own_rows[indices], : divergence.shape[1]]
            mean = reduced_within(mask, divergence, mask.float(), self.config, totals)
            return self.config.teacher_weight * mean

        teacher = None if self.teacher is None else Teacher(self.teacher, self.config.teacher_kl, taught)
        # A response with a zero gradient is scored, for its gap, but not differentiated.
        learns = [index in learned and batch.has_gradient[index] for index in own]
        with (
            self.masters.accumulating(),
            self.scales.observing() if self.scales else contextlib.nullcontext(),
        ):
            return self.learner.run([batch.responses[index] for index in own], part, learns, teacher)

    def _apply(self, loss: Tensor, step: int) -> tuple[float, float]:
        """Returns the loss and the gradient's norm. Weights move only if both are finite."""
        norm = self.masters.gradient_norm()
        if norm is None:
            return 0.0, 0.0
        outcome = float(self.world.sum(loss.view(1), "control")), float(norm)
        if all(map(math.isfinite, outcome)):
            self.optimizer.step(norm, step)
        self.optimizer.discard_gradients()
        return outcome

    def sync(self, step: int) -> float:
        """Returns the share of the sampler's FP4 codes that changed."""
        with seeded(self.config.seed, step, "sync"):
            changed = self.masters.sync()
        if self.scales:
            self.scales.advance()
        return float(changed)
