"""Rows about adapters on a frozen base. Every arm has the same nonzero adapters, and the same kernels for them."""

from typing import Any, Literal

import torch

from fp4rl.experiments.bench.arms import BF16_ARM, LORA_RANK, Arm, time_rollouts, time_steps
from fp4rl.experiments.bench.memory import NEEDS_A_GPU, estimate, one_step
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.steps import by_phase
from fp4rl.experiments.bench.timing import Timing, release_memory, speedup
from fp4rl.models import ModelConfig
from fp4rl.policy.estimate import GIB

_CAP_GIB = 24


def _ours(session: Session) -> Arm:
    return Arm(session.recipe(), lora_rank=LORA_RANK)


def step_with_adapters(
    session: Session, shape: ModelConfig, work: Workload, speculate: Literal["auto", "off"] = "auto"
) -> dict[str, Any]:
    # BF16 goes first, since it only just fits.
    arms = [BF16_ARM, _ours(session)]
    if session.config.controls:
        arms.append(Arm("fp8"))
    baseline, ours, *controls = (
        time_steps(
            session, arm._replace(lora_rank=LORA_RANK, speculate=speculate), session.workload(work), shape
        )
        for arm in arms
    )
    row = speedup(ours["step"], baseline["step"], [control["step"] for control in controls])
    return row | {"phases": by_phase(ours, baseline)}


def step_lora_moe(session: Session) -> dict[str, Any]:
    return step_with_adapters(session, session.moe, session.sizes.step_lora_moe)


def step_lora(session: Session) -> dict[str, Any]:
    return step_with_adapters(
        session, ModelConfig.from_dict(session.sizes.large_dense), session.sizes.step_lora
    )


def lora_cost(session: Session) -> dict[str, Any]:
    work = session.workload(session.sizes.rollout_moe)
    ours, bare = (
        time_rollouts(session, arm, session.moe, work) for arm in (_ours(session), Arm(session.recipe()))
    )
    return speedup(ours, bare) | {"value": ours.seconds / bare.seconds}


def _capped_step(session: Session, shape: ModelConfig, work: Workload, cap_gib: int) -> Timing:
    before = torch.cuda.get_per_process_memory_fraction(session.device)
    release_memory()
    share = cap_gib * GIB / torch.cuda.mem_get_info(session.device)[1]
    torch.cuda.set_per_process_memory_fraction(share, session.device)
    try:
        return one_step(session, shape, work, _ours(session))
    finally:
        torch.cuda.set_per_process_memory_fraction(before, session.device)


def capped_memory(session: Session, shape: ModelConfig, cap_gib: int) -> dict[str, Any]:
    """The value is the peak in GiB that torch counts, with its allocator capped. It fails if that is too little."""
    if session.device.type != "cuda":
        return NEEDS_A_GPU
    work = session.workload(session.sizes.lora_memory)
    timing = _capped_step(session, shape, work, cap_gib)
    # The cap leaves room for one response at a time, which is the least that --dry-run allows for.
    limits = {"cap_gib": cap_gib, "estimated_gib": estimate(session, shape, work, _ours(session)).least}
    return {"value": timing.peak_memory_gib, "ours": timing.report() | limits}


def lora_memory(session: Session) -> dict[str, Any]:
    return capped_memory(session, session.moe, _CAP_GIB)
