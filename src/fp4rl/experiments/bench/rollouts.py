"""Rows for rollouts in which few bytes are read at each step: long tails, and small models."""

from typing import Any

from fp4rl.experiments.bench.arms import time_rollouts
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.steps import with_controls
from fp4rl.models import ModelConfig


def rollout_small(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.small)
    work = session.workload(session.sizes.rollout_small)
    return with_controls(session, lambda arm: time_rollouts(session, arm, shape, work))
