"""Where a step's time goes, beside another recipe's."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from fp4rl.errors import require_setting, required
from fp4rl.experiments.bench.timing import release_memory
from fp4rl.experiments.trace import Labeller, split_trace
from fp4rl.policy.ranks.world import World
from fp4rl.preparation.automatic import PrepareChoice
from fp4rl.runs.clock import Clock, peak_memory_gib
from fp4rl.runs.folder import PHASES
from fp4rl.runs.reproducibility import hardware_name
from fp4rl.train import TrainConfig
from fp4rl.train.inputs import Inputs
from fp4rl.train.resolving import resolved
from fp4rl.train.rollouts import Collector
from fp4rl.train.step import Sample, run_step


@dataclass(frozen=True, kw_only=True)
class ProfileConfig(TrainConfig):
    """Time a few steps of fixed length, and trace one more. No run is written."""

    data: str | None = "arithmetic"
    """A file of problems, or `arithmetic`."""
    steps: int = 5
    """Timed steps, after one to warm up."""
    prompts_per_step: int = 4
    group_size: int = 4
    max_new_tokens: int = 16
    """Every response has this length: EOS is ignored."""
    prepare: PrepareChoice = "none"
    """Must be none: a preparation changes no step's time."""
    against: str = "bf16"
    """A recipe to time too, without exact mode, or `none`."""
    trace: str | None = None
    """Write the traced step to this file, for Perfetto or chrome://tracing."""

    def __post_init__(self) -> None:
        TrainConfig.__post_init__(self)
        if self.against != "none":
            dataclasses.replace(self, recipe=self.against, against="none", exact=False)
        require_setting(self, "prepare", self.prepare == "none", "be none in a profile")
        require_setting(self, "epochs", self.epochs is None, "be left out in a profile, which times --steps")
        for field in ("out", "resume", "resample_rounds", "kl_weight"):
            require_setting(self, field, not getattr(self, field), "be left out of a profile")


def _step(collector: Collector, step: int) -> dict[str, Any]:
    def collect(step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        samples, metrics = collector.collect(step, clock)
        # Real advantages would often be zero here, and the backward pass would then be skipped.
        return [dataclasses.replace(s, advantage=(-1.0) ** index) for index, s in enumerate(samples)], metrics

    return run_step(collector.policy, collector.config, step, collect).metrics


def _traced_step(collector: Collector, step: int, trace: str | None) -> dict[str, dict[str, float]]:
    policy = collector.policy
    activities = [ProfilerActivity.CPU]
    if policy.model.device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with contextlib.ExitStack() as stack:
        for model in {policy.model, policy.sampler_model}:
            stack.enter_context(Labeller(model).attached())
        profiler = stack.enter_context(torch.profiler.profile(activities=activities))
        _step(collector, step)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(trace or Path(scratch) / "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes())["traceEvents"]
    return split_trace(events, policy.model.recipe.activation.format != "bf16")


def _profile_arm(config: ProfileConfig, inputs: Inputs, is_traced: bool) -> dict[str, Any]:
    device, backend = config.hardware()
    release_memory()
    policy = inputs.load_policy(config, World(device))
    # Nothing ends a response early, so that both arms do the same work.
    policy.stop_ids = ()
    collector = Collector(policy, dataclasses.replace(config, stop=()), inputs)
    timed = [_step(collector, step) for step in range(1, config.steps + 2)][1:]
    arm: dict[str, Any] = {
        "recipe": config.recipe,
        "exact": config.exact,
        "arithmetic": backend.arithmetic(policy.model.recipe),
        "seconds": {
            name: sum(times[f"time_{name}"] for times in timed) / len(timed) for name in (*PHASES, "step")
        },
        "peak_memory_gib": peak_memory_gib(device),
    }
    if is_traced:
        arm["traced"] = _traced_step(collector, config.steps + 2, config.trace)
    return arm


def profile(config: ProfileConfig, notify: Callable[[str], None] = print) -> dict[str, Any]:
    """`speedup` is below 1 for a slowdown."""
    required("model", config.model or config.adapter)
    config = resolved(config)
    inputs = Inputs(config, notify)
    result: dict[str, Any] = {"hardware": hardware_name(config.hardware()[0])}
    # The baseline goes first, because a trace leaves much memory behind.
    if config.against != "none":
        other = dataclasses.replace(
            config,
            recipe=config.against,
            sampler_recipe=None,
            kv_cache=None,
            static_scales=False,
            exact=False,
        )
        result["against"] = _profile_arm(other, inputs, is_traced=False)
    result["ours"] = _profile_arm(config, inputs, is_traced=True)
    if "against" in result:
        result["speedup"] = result["against"]["seconds"]["step"] / result["ours"]["seconds"]["step"]
    return result
