"""Rows for rollouts in which few bytes are read at each step: long tails, and small models."""

from statistics import NormalDist
from typing import Any

import numpy as np

from fp4rl.experiments.bench.arms import time_rollouts
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.steps import with_controls
from fp4rl.models import ModelConfig

_MEDIAN_OVER_LONGEST = 1000 / 8192


def ragged_lengths(work: Workload) -> list[int]:
    """The quantiles of a log-normal distribution with a sigma of 1, in a seeded order."""
    count = work.prompts * work.group_size
    normal = [NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)]
    lengths = (np.exp(normal) * _MEDIAN_OVER_LONGEST * work.new_tokens).round().clip(1, work.new_tokens)
    return [int(length) for length in np.random.default_rng(0).permutation(lengths)]


def rollout_ragged(session: Session) -> dict[str, Any]:
    work = session.workload(session.sizes.rollout_ragged)
    lengths = ragged_lengths(work)
    row = with_controls(session, lambda arm: time_rollouts(session, arm, session.dense, work, lengths))
    return row | {"tokens": sum(lengths)}


def rollout_small(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.small)
    work = session.workload(session.sizes.rollout_small)
    return with_controls(session, lambda arm: time_rollouts(session, arm, shape, work))
