"""Rows that time rollouts, updates and whole steps."""

from collections.abc import Callable
from typing import Any

import torch

from fp4rl.experiments.bench.arms import BF16_ARM, CONTROLS, Arm, time_rollouts, time_steps, time_updates
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, speedup, time_alternately
from fp4rl.models import Decoder, ModelConfig

_MOE_UPDATE_LAYERS = 4


def _with_controls(session: Session, measure: Callable[[Arm], Timing]) -> dict[str, Any]:
    ours, baseline = measure(Arm(session.recipe())), measure(BF16_ARM)
    return speedup(ours, baseline, [measure(arm) for arm in CONTROLS if session.config.controls])


def _step_phases(session: Session, arm: Arm) -> dict[str, Timing]:
    return time_steps(session, arm, session.workload(session.sizes.step))


def step(session: Session) -> dict[str, Any]:
    row = _with_controls(session, lambda arm: _step_phases(session, arm)["step"])
    arms = {"ours": Arm(session.recipe()), "baseline": BF16_ARM}
    phases = {
        side: {name: t.seconds for name, t in _step_phases(session, arm).items()}
        for side, arm in arms.items()
    }
    return row | {"phases": phases}


def _copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written per second."""
    source = torch.ones(1 << (30 if device.type == "cuda" else 26), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_alternately({"copy": lambda: target.copy_(source)}, device)[0].seconds


def _least_bf16_bytes(session: Session, work: Workload) -> int:
    """Every decoding step must read all weights, each response's own keys, and each prompt's once."""
    shape = session.dense
    weights = sum(parameter.numel() for parameter in Decoder(shape, "bf16", session.device).parameters())
    tokens = work.prompts * (work.prompt_tokens + work.group_size * work.new_tokens // 2)
    return 2 * work.new_tokens * (weights + tokens * shape.layers * 2 * shape.heads.kv * shape.heads.dim)


def rollout(session: Session) -> dict[str, Any]:
    row = _with_controls(session, lambda arm: _step_phases(session, arm)["rollout"])
    floor = _least_bf16_bytes(session, session.workload(session.sizes.step)) / _copy_bandwidth(session.device)
    return row | {"baseline_bandwidth_share": floor / row["baseline"]["seconds"]}


def sync(session: Session) -> dict[str, Any]:
    phases = _step_phases(session, Arm(session.recipe()))
    share = phases["sync"].seconds / phases["step"].seconds
    return {"value": share, "ours": phases["sync"].report(), "baseline": phases["step"].report()}


def exact_cost(session: Session) -> dict[str, Any]:
    exact, ordinary = (_step_phases(session, Arm(session.recipe(), exact))["step"] for exact in (True, False))
    return speedup(exact, ordinary) | {"value": exact.seconds / ordinary.seconds}


def _update(session: Session, recipe: str, shape: ModelConfig) -> dict[str, Any]:
    work = session.workload(session.sizes.update)
    return speedup(
        time_updates(session, Arm(recipe), shape, work), time_updates(session, BF16_ARM, shape, work)
    )


def update(session: Session) -> dict[str, Any]:
    return _update(session, session.recipe(), session.dense)


def update_bf16_backward(session: Session) -> dict[str, Any]:
    return _update(session, session.recipe("nvfp4-hopper"), session.dense)


def update_moe(session: Session) -> dict[str, Any]:
    layers = min(_MOE_UPDATE_LAYERS, session.moe.layers)
    return _update(
        session, session.recipe(), ModelConfig.from_dict(session.sizes.moe | {"num_hidden_layers": layers})
    )


def rollout_moe(session: Session) -> dict[str, Any]:
    work = session.workload(session.sizes.rollout_moe)
    return _with_controls(session, lambda arm: time_rollouts(session, arm, session.moe, work))
