"""What config.json says about a run, and what may differ when the run is resumed."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from fp4rl.backends import default_device
from fp4rl.errors import UsageError, require
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.files.kept_bases import WARM_START_RUN
from fp4rl.models.settings import ModelSettings
from fp4rl.policy.settings import HARDWARE_SETTINGS
from fp4rl.recipes import get_recipe, recipe_names, register_recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.moving import with_moved_paths
from fp4rl.runs.reproducibility import hardware_name, versions
from fp4rl.tasks import Problem
from fp4rl.tasks.code_fingerprints import code_fingerprints
from fp4rl.tasks.data.columns import UNMARKED_COLUMN
from fp4rl.tasks.data.fingerprints import column_fingerprints, data_fingerprint
from fp4rl.train.config import FIRST_DEFAULTS, TrainConfig, default_decay_steps
from fp4rl.train.settings_file import typed_settings

_NOT_SETTINGS = {
    "format_version",
    "command",
    "recipes",
    "data_fingerprint",
    "column_fingerprints",
    "fingerprints",
    "origin",
    "versions",
    "hardware",
    "started",
    "folder",
}
PER_INVOCATION = {"resume", "resume_if_exists", "allow_changes"}
# The data is compared by its contents, so the file may move.
_OF_INPUTS = {"data", "other_columns", "reward_timeout", "tool_timeout", "reward_process", "allow_other_base"}
_OF_OUTPUTS = {"out", "save_every", "keep_checkpoints", "save_rollouts", "layer_stats_every", "sinks"}
_OF_HARDWARE = {"rank_timeout"} | HARDWARE_SETTINGS
_OF_EVALUATION = {"eval_data", "eval_every", "eval_samples", "eval_temperature", "keep_best"}
FREE_TO_CHANGE = {"steps"} | PER_INVOCATION | _OF_INPUTS | _OF_OUTPUTS | _OF_HARDWARE | _OF_EVALUATION


def base_record(config: ModelSettings, recipes: Iterable[str], folder: str | Path | None) -> dict[str, Any]:
    """What runs and warm starts both store."""
    settings = {
        name: value for name, value in dataclasses.asdict(config).items() if name not in PER_INVOCATION
    }
    return settings | {
        # Without the card's number, so that each rank of a resumed run takes its own.
        "device": "cuda" if config.device == "cuda:0" else config.device,
        "recipes": {name: dataclasses.asdict(get_recipe(name)) for name in recipes},
        "folder": folder and str(Path(folder).expanduser().resolve()),
        "versions": versions(),
        "hardware": hardware_name(default_device(config.device)),
    }


def run_record(config: TrainConfig, problems: Sequence[Problem]) -> dict[str, Any]:
    has_own_reward = bool(config.environment) or any(":" in name for name in config.rewards)
    return base_record(config, filter(None, (config.recipe, config.sampler_recipe)), config.out) | {
        "data_fingerprint": data_fingerprint(problems),
        # A user's reward may read any column. The graders read one more.
        "column_fingerprints": {
            name: found
            for name, found in column_fingerprints(problems).items()
            if has_own_reward or name == UNMARKED_COLUMN
        },
        "fingerprints": code_fingerprints(config),
    }


def recorded_settings(run: RunFolder) -> dict[str, Any]:
    """Unchecked. The run's own recipes become known by their names."""
    record = with_moved_paths(run.read_config(), run.path)
    recipes = record.get("recipes")
    require(isinstance(recipes, dict), f"recipes in {run.path / 'config.json'}", recipes, "be a mapping")
    for name, recipe in record["recipes"].items():
        if name not in recipe_names():
            register_recipe(recipe)
    return {name: value for name, value in record.items() if name not in _NOT_SETTINGS}


def stored_settings(run: RunFolder) -> dict[str, Any]:
    """A run's settings as arguments for TrainConfig."""
    # A finished warm start has its model's config.json where a run has its settings.
    record_holder = run if run.has_steps() else RunFolder(run.path / WARM_START_RUN)
    if record_holder.holds_warm_start():
        raise UsageError(f"{run.path} holds a warm start, and no RL run. Resume it with `fp4rl warmstart`.")
    settings = recorded_settings(run)
    # Runs from before this setting read the prompt and the label alone.
    settings.setdefault("other_columns", False)
    settings = FIRST_DEFAULTS | {"kv_cache": None, "sampler_recipe": None} | settings
    return typed_settings(TrainConfig, settings, str(run.path / "config.json")) | {"out": str(run.path)}


def start_time(run: RunFolder) -> datetime:
    """An older record does not hold it, but was written at the start."""
    with contextlib.suppress(TypeError, ValueError):
        return datetime.fromisoformat(run.read_config().get("started", ""))
    return datetime.fromtimestamp((run.path / "config.json").stat().st_mtime)


def has_default_decay(steps: int, decay_steps: int | None) -> bool:
    return bool(decay_steps) and decay_steps == default_decay_steps(steps)


def stored_fingerprints(run: RunFolder) -> dict[str, str]:
    """Of the models and the code that the run rests on. An older record has none."""
    stored = run.read_config().get("fingerprints")
    return stored if isinstance(stored, dict) else {}


def _compare_contents(run: RunFolder, record: dict[str, Any]) -> tuple[set[str], list[str]]:
    """The settings that name the same contents as before, and a phrase for each content that has changed."""
    before = stored_fingerprints(run)
    now = record["fingerprints"]
    same = {name for name in now if before.get(name) == now[name]}
    changed = [name for name in now if name in before and name not in same]
    if same & {"model", "start"}:
        same |= {"model", "adapter"}
    if not run.checkpoints():
        # The run starts again, so nothing rests on them yet.
        return same, []
    phrases = {
        "start": "the model that the run began with, which it still reads, has other files than before",
        "model": "the model has other files than before",
        "sources": "the problems are divided otherwise among the sources that have weights",
        "teacher": f"the teacher ({record['teacher']}) has other files than before",
    }
    return same, [phrases.get(name) or f"the code of {name} ({record[name]}) was edited" for name in changed]


def changed_settings(before: ModelSettings, now: ModelSettings, left_out: Collection[str]) -> list[str]:
    return [
        f"{name} was {getattr(before, name)!r} and is now {value!r}"
        for name, value in dataclasses.asdict(now).items()
        if name not in left_out and value != getattr(before, name)
    ]


def changed_recipes(stored: Mapping[str, Any], record: Mapping[str, Any]) -> list[str]:
    return [
        f"recipe {name!r} is defined differently"
        for name, recipe in stored.get("recipes", {}).items()
        if name in record["recipes"] and get_recipe(recipe) != get_recipe(name)
    ]


def require_same_run(run: RunFolder, config: TrainConfig, record: dict[str, Any]) -> None:
    before = TrainConfig(**stored_settings(run))
    stored = run.read_config()
    last = run.checkpoints()[-1:]
    has_adapters = any(map(holds_adapter, last))
    if last and not has_adapters and (config.lora_rank or config.adapter):
        raise UsageError(
            "the run trains all weights, and cannot change to adapters. Start a new run from it."
        )
    # A base is compared by its contents. A KL penalty also reads the adapter that the run began with.
    may_differ = {"model"} if has_adapters and not (config.kl_weight and not config.lora_rank) else set()
    decay_follows = has_default_decay(before.steps, before.decay_steps) and (
        config.decay_steps == default_decay_steps(config.steps)
    )
    if decay_follows:
        may_differ.add("decay_steps")
    # A run that stopped while it prepared had not chosen its length.
    if before.max_new_tokens is None:
        may_differ.add("max_new_tokens")
    same_contents, changes = _compare_contents(run, record)
    may_differ |= same_contents
    changes += changed_settings(before, config, FREE_TO_CHANGE | may_differ)
    if config.decay_steps and config.steps != before.steps and not decay_follows:
        changes.append(
            f"steps was {before.steps} and is now {config.steps}, which moves the learning rate's decay"
        )
    if config.optimizer != before.optimizer:
        raise UsageError(
            f"the run's optimizer is {before.optimizer}, and cannot change. Start a new run from it."
        )
    if last and config.prepare != before.prepare:
        raise UsageError(
            f"the run began with --prepare {before.prepare}, which cannot change. Start a new run."
        )
    same_rewards = config.rewards == before.rewards or "reward" in same_contents
    if record["data_fingerprint"] != stored.get("data_fingerprint"):
        changes.append(f"data ({config.data}) holds other problems than before")
    elif isinstance(columns := stored.get("column_fingerprints"), dict) and same_rewards:
        now = record["column_fingerprints"]
        if altered := sorted(name for name in {*columns, *now} if columns.get(name) != now.get(name)):
            changes.append(
                f"data ({config.data}) differs in the columns {', '.join(altered)}, which the reward gets"
            )
    changes += changed_recipes(stored, record)
    if changes and not config.allow_changes:
        raise would_alter(changes)


def would_alter(changes: Sequence[str]) -> UsageError:
    return UsageError(
        f"resuming would alter the run: {'; '.join(changes)}. Undo that, or add --allow-changes."
    )
