"""Rows about memory: a step's peak, and how well it is estimated."""

from typing import Any

from fp4rl.backends.memory import total_bytes
from fp4rl.experiments.bench.arms import LORA_RANK, Arm, checked_step, new_policy, time_steps, train_config
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, release_memory
from fp4rl.models import Decoder, ModelConfig
from fp4rl.models.adapters.lora import empty_adapters
from fp4rl.policy.estimate import GIB, MemoryEstimate, StepSize, estimate_memory
from fp4rl.runs.clock import peak_memory_gib

# Too few tokens to fill the card, so that the estimate is more than the card's size.
_SMALL_STEP = Workload(prompts=1, group_size=8, prompt_tokens=128, new_tokens=64)
NEEDS_A_GPU = {"value": None, "note": "it needs a GPU, whose allocator gives freed memory back"}


def one_step(session: Session, shape: ModelConfig, work: Workload, arm: Arm) -> Timing:
    policy = new_policy(session, shape, arm, work)
    release_memory()
    times, metrics = checked_step(policy, arm, work, step=1)
    peak = peak_memory_gib(session.device)
    details = times | metrics | {"preemptions": policy.sampler.preemptions}
    name = f"{arm}, {work.prompts * work.group_size} × {work.new_tokens} tokens"
    return Timing(name, [times["time_step"]], peak, details)


def estimate(session: Session, shape: ModelConfig, work: Workload, arm: Arm) -> MemoryEstimate:
    config = train_config(arm, work)
    model = Decoder(shape, config.recipes()[0], session.device)
    if lora := config.lora():
        model.set_adapters(lora, empty_adapters(shape, model.projections(), lora, "meta"))
    return estimate_memory(
        [model], config.policy_settings(), StepSize(*work), 1, total_bytes(session.device) / GIB
    )


def _beside_its_estimate(
    session: Session, shape: ModelConfig, work: Workload, arm: Arm, measured: Timing | None = None
) -> dict[str, Any]:
    measured = measured or one_step(session, shape, work, arm)
    peak = estimate(session, shape, work, arm).peak
    return measured.report() | {"estimated_gib": peak, "value": peak / measured.peak_memory_gib}


def memory_estimate(session: Session) -> dict[str, Any]:
    """The value is the ratio furthest from 1: of a small step, the usual one, and a small one with adapters."""
    if session.device.type != "cuda":
        return NEEDS_A_GPU
    arm = Arm(session.recipe())
    usual = session.workload(session.sizes.step)
    cases = [
        _beside_its_estimate(session, session.dense, _SMALL_STEP, arm),
        _beside_its_estimate(session, session.dense, usual, arm, time_steps(session, arm, usual)["step"]),
        _beside_its_estimate(session, session.moe, _SMALL_STEP, arm._replace(lora_rank=LORA_RANK)),
    ]
    value = max((case["value"] for case in cases), key=lambda ratio: abs(ratio - 1))
    return {"value": value, "ours": cases[0], "larger": cases[1:]}
