"""OUT/run: a warm start's settings, metrics and checkpoints, and what may differ when it is resumed."""

import dataclasses
from pathlib import Path
from typing import Any

from fp4rl.diagnostics.cards import Origin
from fp4rl.errors import UsageError, required
from fp4rl.models.files.kept_bases import WARM_START_RUN
from fp4rl.models.settings import absolute
from fp4rl.policy.settings import HARDWARE_SETTINGS
from fp4rl.publishing import require_unused
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import WARM_START
from fp4rl.tasks.data.sources import absolute_data
from fp4rl.train.cards import stored_origin
from fp4rl.train.record import (
    PER_INVOCATION,
    base_record,
    changed_recipes,
    changed_settings,
    recorded_settings,
    stored_fingerprints,
    would_alter,
)
from fp4rl.train.settings_file import typed_settings
from fp4rl.train.warmstart.config import WarmStartConfig

# The data and the model are compared by their contents, so they may move.
_OF_INPUTS = {"data", "model", "adapter", "allow_other_base", "eval_data"}
_OF_CHECKS = {"eval_every", "check_every", "target_accuracy"}
_OF_OUTPUTS = {"out", "save_every", "keep_checkpoints"}
_FREE_TO_CHANGE = {"steps"} | PER_INVOCATION | _OF_INPUTS | _OF_CHECKS | _OF_OUTPUTS | HARDWARE_SETTINGS
_FIXED = ("optimizer", "lora_rank", "layers", "width", "vocab_size", "experts", "experts_per_token")


def run_within(out: str | Path) -> RunFolder:
    return RunFolder(Path(out).expanduser().resolve() / WARM_START_RUN)


def require_new(run: RunFolder) -> None:
    """One that ended before its first checkpoint has nothing to lose, so a mended command may simply start again."""
    out = run.path.parent
    if run.holds_warm_start() and run.checkpoints():
        raise UsageError(
            f"out is {str(out)!r}, but that already holds a warm start. Add --resume to continue it, or choose "
            "another folder."
        )
    is_ours = run.holds_warm_start() or (run.path.is_dir() and run.is_unused())
    require_unused(out, beside=[WARM_START_RUN] if is_ours else [])


def stored_settings(run: RunFolder) -> dict[str, Any]:
    """As arguments for WarmStartConfig."""
    settings = typed_settings(WarmStartConfig, recorded_settings(run), str(run.path / "config.json"))
    return settings | {"out": str(run.path.parent)}


def resolved(config: WarmStartConfig, run: RunFolder) -> WarmStartConfig:
    """With absolute paths and every automatic choice made. One that resumes keeps the choices that it began with."""
    if config.resume and not run.holds_warm_start():
        raise UsageError(
            f"resume is true, but {run.path} holds no warm start. Remove --resume to start one, and to go on from a "
            "finished model, give that as --model."
        )
    changes: dict[str, Any] = {
        "model": absolute(config.model),
        "adapter": absolute(config.adapter),
        "data": absolute_data(required("data", config.data)),
        "eval_data": absolute_data(config.eval_data),
        "resume": config.resume or (config.resume_if_exists and run.holds_warm_start()),
    }
    if changes["resume"]:
        stored = stored_settings(run)
        changes["lr"] = config.lr or stored["lr"]
        if config.recipe in ("auto", stored["recipe"]):
            changes["recipe"] = stored["recipe"]
            changes["kv_cache"] = config.kv_cache or stored["kv_cache"]
        if config.static_scales is None:
            changes["static_scales"] = stored["static_scales"]
    config = dataclasses.replace(config, **changes).chosen()
    return dataclasses.replace(config, lr=config.lr or config.default_rate())


def warm_start_record(config: WarmStartConfig, run: RunFolder, data_fingerprint: str) -> dict[str, Any]:
    fingerprints = {}
    if run.checkpoints() and config.model == stored_settings(run)["model"]:
        # The checkpoint has the weights, so the start may be gone.
        fingerprints = stored_fingerprints(run)
    elif config.model or config.adapter:
        fingerprints = {"model": config.origin().fingerprint()}
    if run.checkpoints():
        origin = stored_origin(run, config)
    else:
        origin = Origin.of(config.origin()) if config.model or config.adapter else Origin()
    return base_record(config, [config.recipe], run.path) | {
        "command": WARM_START,
        "data_fingerprint": data_fingerprint,
        "fingerprints": fingerprints,
        "origin": dataclasses.asdict(origin),
    }


def require_same_kind(run: RunFolder, config: WarmStartConfig) -> None:
    """Refuses settings under which its checkpoint cannot be loaded."""
    before = stored_settings(run)
    for name in _FIXED:
        if getattr(config, name) != before[name]:
            raise UsageError(
                f"{name} is {getattr(config, name)!r}, but the warm start began with {before[name]!r}, which cannot "
                "change. Undo that, or choose another --out."
            )


def require_same_run(run: RunFolder, config: WarmStartConfig, record: dict[str, Any]) -> None:
    before = WarmStartConfig(**stored_settings(run))
    stored = run.read_config()
    changes = changed_settings(before, config, _FREE_TO_CHANGE) + changed_recipes(stored, record)
    if config.decay_steps and config.steps != before.steps:
        changes.append(
            f"steps was {before.steps} and is now {config.steps}, which moves the learning rate's decay"
        )
    if record["fingerprints"] != stored_fingerprints(run):
        changes.append("the model has other files than before")
    if record["data_fingerprint"] != stored.get("data_fingerprint"):
        changes.append(f"data ({config.data}) holds other examples than before")
    if changes and not config.allow_changes:
        raise would_alter(changes)
