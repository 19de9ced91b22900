"""Rows at the shapes of Qwen3.5, whose layers are mostly Gated DeltaNet."""

from typing import Any

from fp4rl.experiments.bench.adapters import capped_memory, step_with_adapters
from fp4rl.experiments.bench.arms import CONTROLS, Arm, time_rollouts
from fp4rl.experiments.bench.peer import beside_peer_on_random_weights
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.steps import step_cost, with_controls
from fp4rl.models import ModelConfig
from fp4rl.recipes import get_recipe

_CAP_GIB = 30
# Heads of 256 take no 4-bit cache.
_CONTROLS = [arm for arm in CONTROLS if get_recipe(arm.recipe).kv_cache != "nvfp4"]


def rollout_hybrid(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.hybrid)
    work = session.workload(session.sizes.step)
    row = with_controls(
        session, lambda arm: time_rollouts(session, arm._replace(speculate="off"), shape, work), _CONTROLS
    )
    return row | beside_peer_on_random_weights(session, row["ours"]["seconds"], shape, work)


def exact_cost_hybrid(session: Session) -> dict[str, Any]:
    arm = Arm(session.recipe(), speculate="off")
    return step_cost(session, arm, arm._replace(exact=False), ModelConfig.from_dict(session.sizes.hybrid))


def step_lora_hybrid(session: Session) -> dict[str, Any]:
    shape = ModelConfig.from_dict(session.sizes.hybrid_moe)
    return step_with_adapters(session, shape, session.sizes.step_lora_moe, speculate="off")


def lora_memory_hybrid(session: Session) -> dict[str, Any]:
    return capped_memory(session, ModelConfig.from_dict(session.sizes.hybrid_moe), _CAP_GIB)
