"""Rows that time rollouts, updates and whole steps."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fp4rl.experiments.bench.arms import (
    BF16_ARM,
    CONTROLS,
    Arm,
    cached_values_per_token,
    time_rollouts,
    time_steps,
    time_updates,
)
from fp4rl.experiments.bench.peer import beside_peer_on_random_weights
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, speedup, time_alternately
from fp4rl.models import ModelConfig
from fp4rl.policy.ranks.world import is_launched_by_torchrun

_MOE_UPDATE_LAYERS = 4


def with_controls(
    session: Session, measure: Callable[[Arm], Timing], controls: Sequence[Arm] = CONTROLS
) -> dict[str, Any]:
    ours = measure(Arm(session.recipe()))
    baseline = measure(BF16_ARM)
    return speedup(ours, baseline, [measure(arm) for arm in controls if session.config.controls])


def _step_phases(session: Session, arm: Arm, shape: ModelConfig | None = None) -> dict[str, Timing]:
    return time_steps(session, arm, session.workload(session.sizes.step), shape)


def by_phase(ours: dict[str, Timing], baseline: dict[str, Timing]) -> dict[str, dict[str, float]]:
    sides = {"ours": ours, "baseline": baseline}
    return {side: {name: timing.seconds for name, timing in phases.items()} for side, phases in sides.items()}


def step(session: Session) -> dict[str, Any]:
    row = with_controls(session, lambda arm: _step_phases(session, arm)["step"])
    ours, baseline = (_step_phases(session, arm) for arm in (Arm(session.recipe()), BF16_ARM))
    return row | {"phases": by_phase(ours, baseline)}


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second."""
    source = torch.ones(1 << (30 if device.type == "cuda" else 26), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_alternately({"copy": lambda: target.copy_(source)}, device)[0].seconds


def _least_bf16_bytes(shape: ModelConfig, work: Workload) -> int:
    """Every decoding step must read all weights, each response's own keys, and each prompt's once."""
    tokens = work.prompts * (work.prompt_tokens + work.group_size * work.new_tokens // 2)
    return 2 * work.new_tokens * (shape.matrix_weights + tokens * cached_values_per_token(shape))


def rollout(session: Session) -> dict[str, Any]:
    row = with_controls(session, lambda arm: _step_phases(session, arm)["rollout"])
    work = session.workload(session.sizes.step)
    floor = _least_bf16_bytes(session.dense, work) / _copy_bandwidth(session.device)
    row["baseline_bandwidth_share"] = floor / row["baseline"]["seconds"]
    return row | beside_peer_on_random_weights(session, row["ours"]["seconds"], session.dense, work)


def step_cost(session: Session, arm: Arm, without: Arm, shape: ModelConfig | None = None) -> dict[str, Any]:
    # The baseline goes first, because NCCL keeps the memory that it takes.
    baseline = _step_phases(session, without, shape)
    ours = _step_phases(session, arm, shape)
    value = ours["step"].seconds / baseline["step"].seconds
    return speedup(ours["step"], baseline["step"]) | {"value": value, "phases": by_phase(ours, baseline)}


def exact_cost(session: Session) -> dict[str, Any]:
    return step_cost(session, Arm(session.recipe()), Arm(session.recipe(), exact=False))


def sharding_cost(session: Session) -> dict[str, Any]:
    if not is_launched_by_torchrun() or os.environ["WORLD_SIZE"] != "1":
        return {"value": None, "note": "run it as `torchrun --nproc-per-node 1 -m fp4rl bench sharding-cost`"}
    row = step_cost(session, Arm(session.recipe(), sharded=True), Arm(session.recipe()))
    return row | {"bf16_broadcast_bytes": 2 * session.dense.matrix_weights}


def _update(session: Session, shape: ModelConfig) -> dict[str, Any]:
    work = session.workload(session.sizes.update)
    ours, baseline = (time_updates(session, arm, shape, work) for arm in (Arm(session.recipe()), BF16_ARM))
    return speedup(ours, baseline)


def update(session: Session) -> dict[str, Any]:
    return _update(session, session.dense)


def update_moe(session: Session) -> dict[str, Any]:
    layers = min(_MOE_UPDATE_LAYERS, len(session.moe.layers))
    return _update(session, ModelConfig.from_dict(session.sizes.moe | {"num_hidden_layers": layers}))


def rollout_moe(session: Session) -> dict[str, Any]:
    work = session.workload(session.sizes.rollout_moe)
    row = with_controls(session, lambda arm: time_rollouts(session, arm, session.moe, work))
    return row | beside_peer_on_random_weights(session, row["ours"]["seconds"], session.moe, work)
