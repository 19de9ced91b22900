"""Benchmarks. Each row times us beside its baseline in one run, on random weights at real shapes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fp4rl.errors import require_choice
from fp4rl.experiments.bench import (
    adapters,
    layers,
    memory,
    rollouts,
    serving,
    steps,
    transformers_baseline,
)
from fp4rl.experiments.bench.session import BenchConfig, Session
from fp4rl.experiments.bench.timing import release_memory
from fp4rl.runs.reproducibility import hardware_name, versions


class Row(NamedTuple):
    measure: Callable[[Session], dict[str, Any]]
    meaning: str
    is_speedup: bool = True


ROWS = {
    "baseline": Row(
        transformers_baseline.baseline, "our BF16 forward and backward against compiled transformers"
    ),
    "linear": Row(layers.linear, "a layer's projections, quantization included, against cuBLAS BF16"),
    "decode-linear": Row(layers.decode_linear, "a layer's GEMMs at 16 tokens against cuBLAS BF16"),
    "decode-packed": Row(layers.decode_packed, "the same at 16 tokens, with only packed weights"),
    "update": Row(steps.update, "an update against BF16"),
    "rollout": Row(steps.rollout, "a rollout against BF16"),
    "rollout-small": Row(rollouts.rollout_small, "a small model's rollout against BF16"),
    "rollout-moe": Row(steps.rollout_moe, "a mixture-of-experts rollout against BF16"),
    "update-moe": Row(steps.update_moe, "a mixture-of-experts update against BF16"),
    "step": Row(steps.step, "a whole RL step against BF16"),
    "serve": Row(serving.serve, "the server's tokens a second over Sampler.generate's", False),
    "step-lora-moe": Row(
        adapters.step_lora_moe, "a mixture-of-experts step with adapters against a BF16 base"
    ),
    "step-lora": Row(adapters.step_lora, "a large dense model's step with adapters against a BF16 base"),
    "lora-cost": Row(
        adapters.lora_cost, "a rollout's time over its time without adapters; lower is better", False
    ),
    "lora-memory": Row(
        adapters.lora_memory, "peak GiB of a mixture-of-experts step with adapters, capped", False
    ),
    "exact-cost": Row(
        steps.exact_cost, "a step's time over its time without exact mode; lower is better", False
    ),
    "memory-estimate": Row(memory.memory_estimate, "--dry-run's expected peak over the measured one", False),
    "sharding-cost": Row(
        steps.sharding_cost, "a sharded step's time on one rank over the plain step's; lower is better", False
    ),
}


def run_rows(names: Sequence[str], config: BenchConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's `value`, with the timings behind it. Rows that time the same work share one measurement."""
    for name in names:
        require_choice("a benchmark's name", name, ROWS)
    session = Session(config)
    about = {"shapes": config.shapes, "hardware": hardware_name(session.device), "versions": versions()}
    about |= {"backend": session.backend.name}
    with session.cleanup:
        for name in names:
            yield name, ROWS[name].measure(session) | {"meaning": ROWS[name].meaning} | about
            release_memory()


__all__ = ["ROWS", "BenchConfig", "run_rows"]
