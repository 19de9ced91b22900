"""Rows about memory: one step with very long responses, and how the peak grows with the tokens."""

from typing import Any

from fp4rl.experiments.bench.arms import Arm, new_engine, run_step
from fp4rl.experiments.bench.session import Session, Workload
from fp4rl.experiments.bench.timing import Timing, check, release_memory
from fp4rl.models import ModelConfig
from fp4rl.train.clock import peak_memory_gib

_GROWTH = 10
_LAYERS = 4


def _one_step(session: Session, shape: ModelConfig, work: Workload) -> Timing:
    arm = Arm(session.recipe())
    engine = new_engine(session, shape, arm, work)
    release_memory()
    at_rest = peak_memory_gib(session.device)
    times, metrics = run_step(engine, arm, work, step=1)
    peak = peak_memory_gib(session.device)
    details = times | metrics | {"above_rest_gib": peak - at_rest, "preemptions": engine.sampler.preemptions}
    name = f"{arm}, {work.prompts * work.group_size} × {work.new_tokens} tokens"
    return Timing(name, [times["time_step"]], peak, details)


def long_responses(session: Session) -> dict[str, Any]:
    """The value is the peak in GiB."""
    timing = _one_step(session, session.dense, session.workload(session.sizes.long_responses))
    return {"value": timing.peak_memory_gib, "ours": timing.report()}


def memory_growth(session: Session) -> dict[str, Any]:
    """The value is the larger growth, with ten times the tokens, of what a step needs beyond weights and Adam."""
    if session.device.type != "cuda":
        return {"value": None, "note": "it needs a GPU, whose allocator gives freed memory back"}
    shape = ModelConfig.from_dict(session.sizes.dense | {"num_hidden_layers": _LAYERS})
    usual = session.workload(session.sizes.step)._replace(prompts=1)
    works = (usual, usual._replace(new_tokens=_GROWTH * usual.new_tokens), usual._replace(prompts=_GROWTH))
    base, *larger = (_one_step(session, shape, work) for work in works)
    growths = [timing.details["above_rest_gib"] / base.details["above_rest_gib"] for timing in larger]
    check(max(growths) <= _GROWTH, f"memory grew {max(growths):.1f} times with {_GROWTH} times the tokens")
    listed = [timing.report() | {"value": growth} for timing, growth in zip(larger, growths, strict=True)]
    return {"value": max(growths), "ours": base.report(), "larger": listed}
