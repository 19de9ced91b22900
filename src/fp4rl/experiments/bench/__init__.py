"""Benchmarks. Each row times us beside its baseline in one run. All but `reasoning` use random weights."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fp4rl.errors import require_choice, require_setting, required
from fp4rl.experiments.bench import (
    adapters,
    hybrids,
    layers,
    memory,
    reasoning,
    rollouts,
    serving,
    steps,
    transformers_baseline,
)
from fp4rl.experiments.bench.session import BenchConfig, Session
from fp4rl.experiments.bench.timing import release_memory
from fp4rl.experiments.bench.vllm_variants import VARIANTS
from fp4rl.runs.reproducibility import hardware_name, versions


class Row(NamedTuple):
    measure: Callable[[Session], dict[str, Any]]
    meaning: str
    is_speedup: bool = True


ROWS = {
    "reasoning": Row(
        reasoning.reasoning, "a real model's rollout in training, against the same without drafts"
    ),
    "baseline": Row(
        transformers_baseline.baseline, "our BF16 forward and backward against compiled transformers"
    ),
    "linear": Row(layers.linear, "a layer's projections, quantization included, against cuBLAS BF16"),
    "decode-linear": Row(layers.decode_linear, "a layer's GEMMs at 16 tokens against cuBLAS BF16"),
    "decode-packed": Row(layers.decode_packed, "the same at 16 tokens, with only packed weights"),
    "decode-tail": Row(rollouts.decode_tail, "a token of a few long sequences, without drafts, against BF16"),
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
    "speculation-cost": Row(
        rollouts.speculation_cost, "a rollout's time over its time without drafts; lower is better", False
    ),
    "exact-cost": Row(
        steps.exact_cost, "a step's time over its time without exact mode; lower is better", False
    ),
    "rollout-hybrid": Row(
        hybrids.rollout_hybrid, "a rollout with Gated DeltaNet, without drafts, against BF16"
    ),
    "exact-cost-hybrid": Row(
        hybrids.exact_cost_hybrid, "exact-cost with Gated DeltaNet, without drafts", False
    ),
    "step-lora-hybrid": Row(hybrids.step_lora_hybrid, "step-lora-moe with Gated DeltaNet, without drafts"),
    "lora-memory-hybrid": Row(hybrids.lora_memory_hybrid, "lora-memory with Gated DeltaNet", False),
    "memory-estimate": Row(memory.memory_estimate, "--dry-run's expected peak over the measured one", False),
    "sharding-cost": Row(
        steps.sharding_cost, "a sharded step's time on one rank over the plain step's; lower is better", False
    ),
}


_ROWS_WITH_A_PEER = ("reasoning", "rollout", "rollout-moe", "rollout-hybrid")


def _check(names: Sequence[str], config: BenchConfig) -> None:
    for name in names:
        require_choice("a benchmark's name", name, ROWS)
    for field in ("model", "data"):
        value = getattr(config, field)
        if "reasoning" in names:
            required(field, value)
        require_setting(config, field, "reasoning" in names or not value, "come with the row reasoning")
    compared = set(names).intersection(_ROWS_WITH_A_PEER)
    rule = f"come with one of the rows {', '.join(_ROWS_WITH_A_PEER)}"
    require_setting(config, "peer", compared or not config.peer, rule)
    if config.peer_variants and compared - {"reasoning"}:
        has_plain = any(not VARIANTS[name].speculation for name in config.peer_variants)
        require_setting(config, "peer_variants", has_plain, "include one without drafts, for random weights")


def run_rows(
    names: Sequence[str], config: BenchConfig, notify: Callable[[str], None] = print
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's `value`, with the timings behind it. Rows that time the same work share one measurement.

    Without `names`, all rows run, and `reasoning` among them if there is a model for it.
    """
    names = names or [name for name in ROWS if name != "reasoning" or config.model]
    _check(names, config)
    # It goes first, so that a fault in its model or data shows before any work.
    names = sorted(names, key=lambda name: name != "reasoning")
    session = Session(config, notify)
    about = {"shapes": config.shapes, "hardware": hardware_name(session.device), "versions": versions()}
    about |= {"backend": session.backend.name}
    with session.cleanup:
        for name in names:
            yield name, ROWS[name].measure(session) | {"meaning": ROWS[name].meaning} | about
            release_memory()


__all__ = ["ROWS", "BenchConfig", "run_rows"]
