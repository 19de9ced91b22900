"""One RL step: rollout, updates and sync. The trainer, the benchmark and the profiler all run this one."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp4rl.objectives import Tokens
from fp4rl.policy import NotFiniteError, Policy
from fp4rl.policy.batch import Batch
from fp4rl.response import Response
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.runs.reproducibility import seeded
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.train.config import TrainConfig


@dataclass(frozen=True)
class Sample:
    response: Response
    reward: float
    """Before any length penalty. NaN if the reward function gave None."""
    advantage: float
    extras: dict[str, Any] = field(default_factory=dict)
    attempt: Attempt | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """Each of several rewards, before its weight."""


Collect = Callable[[int, Clock], tuple[Sequence[Sample], dict[str, Any]]]
"""Takes the step's number and its clock, and returns the samples to learn from with metrics about them."""


class Update(NamedTuple):
    metrics: dict[str, Any]
    tokens: Tokens
    """Every sampled token with the learner's log-prob before the update, masked from the loss or not."""
    was_finite: bool
    applied: int
    """How many of the rollout's updates moved the weights."""


class Step(NamedTuple):
    samples: Sequence[Sample]
    update: Update
    metrics: dict[str, Any]


def run_step(policy: Policy, config: TrainConfig, step: int, collect: Collect) -> Step:
    """Steps count from 1."""
    device = policy.model.device
    clock = Clock(device)
    policy.world.sent.clear()
    samples, of_rollout = collect(step, clock)
    with clock.phase("update"), seeded(config.seed, step, "update"):
        update = _update(policy, config, step, samples)
    with clock.phase("sync"), seeded(config.seed, step, "sync"):
        of_sync = policy.sync()
    metrics = of_rollout | update.metrics | of_sync | clock.times()
    metrics |= {f"bytes_{purpose}": count for purpose, count in policy.world.sent.items()}
    metrics["peak_memory_gib"] = peak_memory_gib(device)
    return Step(samples, update, metrics)


def _shares(responses: int, config: TrainConfig) -> list[range]:
    """Whole groups for each of the rollout's updates."""
    groups = math.ceil(responses / config.group_size)
    count = min(config.updates_per_rollout, groups)
    first_groups = [groups * share // count for share in range(count + 1)]
    ends = [min(group * config.group_size, responses) for group in first_groups]
    return [range(start, end) for start, end in itertools.pairwise(ends)]


def _update(policy: Policy, config: TrainConfig, step: int, samples: Sequence[Sample]) -> Update:
    responses = [sample.response for sample in samples]
    advantages = torch.tensor([sample.advantage for sample in samples])
    counted = [response.finished or not config.mask_truncated for response in responses]
    batch = Batch(responses, advantages, policy.model.device, counted, config.longest_response)
    lr = config.schedule().rate(step)
    updates_before = policy.optimizer.updates
    passes: list[dict[str, Any]] = []
    norms = []
    for share in _shares(len(batch), config):
        if passes:
            policy.masters.sync(learner_only=True)
        passes.append(policy.forward_backward(batch, share=share))
        try:
            norms.append(policy.optim_step(lr, sync=False)["grad_norm"])
        except NotFiniteError as error:
            norms.append(error.grad_norm)
    losses = [metrics["loss"] for metrics in passes]
    return Update(
        metrics=passes[0] | {"loss": sum(losses) / len(losses), "grad_norm": sum(norms) / len(norms)},
        tokens=batch.scored_tokens(),
        was_finite=all(map(math.isfinite, losses + norms)),
        applied=policy.optimizer.updates - updates_before,
    )
