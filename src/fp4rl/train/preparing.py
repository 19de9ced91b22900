"""The preparation that a run makes before its first step, in its own folder."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fp4rl.errors import Fp4rlError
from fp4rl.models import Source
from fp4rl.preparation import REPORT_FILE, Preparation, PrepareConfig, Tick, read_report
from fp4rl.preparation.automatic import PrepareChoice, is_due, level_for, repeated, sized
from fp4rl.preparation.stages import is_as_prepared
from fp4rl.preparation.work import work_path
from fp4rl.runs import RunFolder
from fp4rl.tasks import Prompt
from fp4rl.tasks.data.fingerprints import data_fingerprint
from fp4rl.train.config import TrainConfig

Watch = Callable[[Iterator[Tick]], None]
"""Takes a preparation through its ticks, and may show them."""

_SHARED = (
    *("kv_cache", "static_scales", "weights", "backend", "device", "seed", "recompute", "cache_tokens"),
    *("micro_batch_tokens", "lora_rank", "lora_alpha", "lora_targets", "lora_experts"),
)
# A finished preparation serves a run that starts again, as long as these are what they were.
_DECIDING = ("recipe", "kv_cache", "static_scales", "lora_rank", "lora_alpha", "lora_experts")


class PreparationStoppedError(Fp4rlError):
    def __init__(self, stop_signal: int) -> None:
        super().__init__("the preparation was stopped, and is saved. Add --resume to continue.")
        self.stop_signal = stop_signal


def exhaust(ticks: Iterator[Tick]) -> None:
    for _ in ticks:
        pass


def _responses(config: TrainConfig) -> int:
    return config.steps * config.prompts_per_step * config.group_size


def _unsized(config: TrainConfig, source: Source) -> PrepareConfig:
    """For the sampler's recipe, since that is where the responses come from."""
    settings = {name: getattr(config, name) for name in _SHARED}
    if source.adapter:
        # The base alone is prepared. Its own adapter stays empty, and the user's takes its place.
        settings["lora_rank"] = config.lora_rank or 1
    _, recipe = config.recipes()
    return PrepareConfig(
        **settings,
        model=source.name,
        out=str(RunFolder(config.out or "").prepared),
        recipe=recipe.name,
        exact=config.exact,
        speculate=config.speculate,
        max_new_tokens=min(
            config.max_new_tokens or PrepareConfig.max_new_tokens, PrepareConfig.max_new_tokens
        ),
    )


def chosen_level(config: TrainConfig) -> PrepareChoice:
    """`quick`, `full` or `none`. The config's recipe must be chosen."""
    if config.prepare == "none":
        return "none"
    source = config.origin(weights=False)
    if not is_due(config.prepare, source, config.recipes()[1]):
        return "none"
    return level_for(config.prepare, _unsized(config, source), source, _responses(config))


def planned(config: TrainConfig, source: Source, prompts: Sequence[Prompt], room: int) -> PrepareConfig:
    """`room` is the number of positions after the longest prompt."""
    unsized = _unsized(config, source)
    fitting = dataclasses.replace(unsized, max_new_tokens=min(unsized.max_new_tokens, room))
    return sized(fitting, config.prepare, source, prompts, _responses(config))


def _serves(prepared: Path, plan: PrepareConfig, prompts: Sequence[Prompt]) -> bool:
    if not (prepared / REPORT_FILE).exists():
        return False
    report = read_report(prepared)
    before = report["settings"]
    same_settings = all(before[name] == getattr(plan, name) for name in _DECIDING)
    same_level = bool(before["distill_steps"]) == bool(plan.distill_steps)
    same_data = report["data_fingerprint"] == data_fingerprint([prompt.problem for prompt in prompts])
    same_model = report.get("model_fingerprint") == plan.origin().fingerprint()
    return same_settings and same_level and same_data and same_model and is_as_prepared(prepared)


def pending_preparation(
    folder: RunFolder, plan: PrepareConfig, prompts: Sequence[Prompt], notify: Callable[[str], None]
) -> Preparation | None:
    """For a run without a checkpoint. None if an earlier start has finished it, and one under way resumes."""
    prompts = repeated(prompts, plan)
    if _serves(folder.prepared, plan, prompts):
        return None
    folder.discard_prepared()
    has_begun = bool(RunFolder(work_path(folder.prepared)).checkpoints())
    return Preparation(dataclasses.replace(plan, resume=has_begun), notify, prompts)
