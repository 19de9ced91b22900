"""A study's file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require, require_choice, required
from fp4rl.json_files import read_json
from fp4rl.models.files.source import names_adapter
from fp4rl.policy.optimizer import adapter_rate
from fp4rl.preparation import PrepareConfig
from fp4rl.recipes import get_recipe
from fp4rl.tasks import PromptSettings
from fp4rl.train import TrainConfig, WarmStartConfig
from fp4rl.train.config import FIRST_DEFAULTS
from fp4rl.train.epochs import LENGTHS
from fp4rl.train.settings_file import read_yaml, typed_settings

_KEYS = ("out", "seeds", "warmstart", "prepare", "base", "arms", "quantize_after", "final")
_SET_BY_THE_STUDY = ("out", "seed", "resume", "resume_if_exists", "allow_changes", "model", "adapter")
_PREPARED_LIKE_THE_ARM = ("model", "data", "kv_cache", "weights", "backend", "device")


@dataclass(frozen=True, kw_only=True)
class FinalEvaluation:
    samples: tuple[int, ...] = ()
    """For each set of eval_data in turn, in place of eval_samples."""
    greedy: bool = True
    """Also evaluate greedily, in a study that samples."""
    bf16: bool = True
    """Also evaluate a quantized arm's master weights in BF16."""
    instruction: str | None = None
    """Text added to each prompt, in place of the arm's instruction."""


@dataclass(frozen=True)
class StudyPlan:
    out: Path
    seeds: tuple[int, ...]
    arms: dict[str, TrainConfig]
    warm_start: WarmStartConfig | None
    quantize_after: str
    """The recipe that BF16 arms are also evaluated in."""
    preparations: dict[str, PrepareConfig] = field(default_factory=dict)
    """For the arms that start from a prepared model. Each still lacks its `out`."""
    own_seeds: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For the arms that do not run on the study's seeds."""
    baselines: dict[str, str] = field(default_factory=dict)
    """For the arms that are compared with another than the first."""
    untrained: frozenset[str] = frozenset()
    """The arms with `steps: 0`, whose start is only evaluated. Their configs keep the base's length."""
    final: FinalEvaluation = FinalEvaluation()


def _section(value: Any, where: str) -> Mapping[str, Any]:
    require(isinstance(value, Mapping | None), where, value, "hold settings as `name: value` lines")
    return value or {}


def _seeds(seeds: Any, where: str = "seeds") -> tuple[int, ...]:
    are_whole = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds)
    are_distinct = are_whole and 0 < len(set(seeds)) == len(seeds)
    require(are_distinct, where, seeds, "be a list of different whole numbers")
    return tuple(seeds)


def first_distillation_rate(has_adapters: bool) -> float:
    """What version 1 of study results means where it leaves a preparation's rate out."""
    return 1e-4 if has_adapters else 1e-5


def _preparation(
    arm: TrainConfig, common: Any, own: Any, where: str, has_first_defaults: bool
) -> PrepareConfig:
    """For the arm's sampler. It is exact even if the arm is not, so that both kinds of arm share one start."""
    settings: dict[str, Any] = {}
    for section in (common, None if own is True else own):
        settings |= typed_settings(
            PrepareConfig, _section(section, f"prepare in {where}"), f"{where}, prepare,"
        )
    for name in ("out", "resume", "model"):
        require(name not in settings, f"{name} of prepare", settings.get(name), "be left to the study")
    shared = [*_PREPARED_LIKE_THE_ARM, *(entry.name for entry in fields(PromptSettings))]
    recipe = arm.sampler_recipe or arm.recipe
    inherited: dict[str, Any] = {name: getattr(arm, name) for name in shared} | {"recipe": recipe}
    inherited["max_new_tokens"] = arm.length_limit
    recipe = settings.get("recipe") or recipe
    inherited["exact"] = recipe == "auto" or not get_recipe(recipe).obstacle_to_exactness
    if has_first_defaults:
        inherited["lr"] = first_distillation_rate(bool(settings.get("lora_rank")))
    try:
        return PrepareConfig(**inherited | settings)
    except UsageError as error:
        raise UsageError(f"in {where}, prepare: {error}") from None


def _began_with_first_defaults(folders: Sequence[Path]) -> bool:
    """Whether fp4rl 0.1 made a result or a run in one of them."""
    patterns = ("results/*.json", "runs/*/config.json")
    stored = (read_json(path) for folder in folders for pattern in patterns for path in folder.glob(pattern))
    return any(is_of_first_release(record) for record in stored)


def is_of_first_release(record: Mapping[str, Any]) -> bool:
    versions = record.get("versions")
    return isinstance(versions, dict) and versions.get("fp4rl") == "0.1.0"


def _has_no_steps(arm: Mapping[str, Any]) -> bool:
    return type(arm.get("steps")) is int and arm["steps"] == 0


def _check_untrained(name: str, arm: TrainConfig) -> None:
    """A run would choose these two for itself."""
    rule = "be set, since the arm has no steps"
    require(arm.max_new_tokens is not None, f"max_new_tokens of arm {name}", arm.max_new_tokens, rule)
    rule = "be true or false, since the arm has no steps"
    require(arm.prepare == "none", f"prepare of arm {name}", arm.prepare, rule)


def _final_evaluation(section: Any, arms: Mapping[str, TrainConfig], path: str) -> FinalEvaluation:
    final = FinalEvaluation(**typed_settings(FinalEvaluation, _section(section, "final"), f"{path}, final,"))
    if not final.samples:
        return final
    for arm in arms.values():
        has_one_each = len(final.samples) == len(arm.eval_data) and min(final.samples) >= 1
        rule = f"be a number above 0 for each of the {len(arm.eval_data)} sets of eval_data"
        require(has_one_each, "samples of final", list(final.samples), rule)
        rule = "come with an eval_temperature above 0"
        require(arm.eval_temperature > 0, "samples of final", list(final.samples), rule)
    return final


def _arm(
    name: Any, changes: Mapping[str, Any], base: dict[str, Any], path: str, has_first_defaults: bool
) -> TrainConfig:
    is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w.+-]{0,80}", name, re.ASCII)
    require(
        bool(is_plain), "an arm's name", name, "be letters, digits and . + - _ alone, as it names a folder"
    )
    of_training = {
        key: value for key, value in changes.items() if key not in ("prepare", "seeds", "compare_with")
    }
    if _has_no_steps(changes):
        del of_training["steps"]
    if "prepare" in changes:
        # Anything but one of train's choices asks for a preparation of the study's own, or for none.
        of_training["prepare"] = changes["prepare"] if isinstance(changes["prepare"], str) else "none"
    settings = typed_settings(TrainConfig, of_training, f"{path}, arm {name},")
    for key in _SET_BY_THE_STUDY:
        require(key not in settings, f"{key} of arm {name}", settings.get(key), "be left to the study")
    is_kept = (base | settings).get("keep_best")
    require(not is_kept, f"keep_best of arm {name}", is_kept, "be left out: a study compares final models")
    if LENGTHS & settings.keys():
        base = {key: value for key, value in base.items() if key not in LENGTHS}
    # An arm that does not ask for a preparation may be the control of those that do.
    settings = {"prepare": "none"} | base | settings
    if has_first_defaults:
        has_adapters = settings.get("lora_rank") or names_adapter(settings["model"])
        rates = {"lr": adapter_rate(FIRST_DEFAULTS["lr"])} if has_adapters else {}
        settings = FIRST_DEFAULTS | rates | settings
    try:
        return TrainConfig(**settings)
    except UsageError as error:
        raise UsageError(f"in {path}, arm {name}: {error}") from None


def read_plan(
    path: str,
    out: str | None = None,
    model: str | None = None,
    data: str | None = None,
    eval_data: tuple[str, ...] = (),
    merge: Sequence[str] = (),
) -> StudyPlan:
    """`model` replaces the file's start, its warm start included. `data` replaces the first data that it reads.

    A study goes on with the defaults that it began with, in its own folder or in one that it will `merge`.
    """
    contents = read_yaml(path)
    for key in contents:
        require_choice(f"a key of {path}", key, _KEYS)
    folder = Path(required("out", out or str(contents.get("out") or ""))).expanduser()
    seeds = _seeds(contents.get("seeds", [0]))
    base = typed_settings(TrainConfig, _section(contents.get("base"), "base"), f"{path}, base,")
    require(not base.get("adapter"), "adapter of base", base.get("adapter"), "be given as the model")
    has_first_defaults = _began_with_first_defaults([folder, *(Path(name).expanduser() for name in merge)])
    warm_start = None
    if "warmstart" in contents:
        model = model or str(folder / "warmstart")
        settings = typed_settings(
            WarmStartConfig, _section(contents["warmstart"], "warmstart"), f"{path}, warmstart,"
        )
        settings.update(out=model, data=data or settings.get("data"))
        warm_start = WarmStartConfig(**settings)
        data = base.get("data") or str(Path(model) / "problems.jsonl")
    base["model"] = required("model", model or base.get("model"))
    base["data"] = required("data", data or base.get("data"))
    base["eval_data"] = eval_data or base.get("eval_data", ())
    listed = {
        name: _section(arm, f"arm {name}") for name, arm in _section(contents.get("arms"), "arms").items()
    }
    arms = {name: _arm(name, changes, base, path, has_first_defaults) for name, changes in listed.items()}
    require(bool(arms), "arms", arms, "name at least one arm")
    quantize_after = str(contents.get("quantize_after", "nvfp4"))
    get_recipe(quantize_after)
    preparations = {
        name: _preparation(
            arms[name], contents.get("prepare"), arm["prepare"], f"{path}, arm {name}", has_first_defaults
        )
        for name, arm in listed.items()
        if arm.get("prepare", False) is not False and not isinstance(arm["prepare"], str)
    }
    own_seeds = {
        name: _seeds(arm["seeds"], f"seeds of arm {name}") for name, arm in listed.items() if "seeds" in arm
    }
    baselines = {name: arm["compare_with"] for name, arm in listed.items() if "compare_with" in arm}
    for name, baseline in baselines.items():
        require_choice(f"compare_with of arm {name}", baseline, list(arms))
    untrained = frozenset(name for name, arm in listed.items() if _has_no_steps(arm))
    for name in sorted(untrained):
        _check_untrained(name, arms[name])
    final = _final_evaluation(contents.get("final"), arms, path)
    return StudyPlan(
        folder, seeds, arms, warm_start, quantize_after, preparations, own_seeds, baselines, untrained, final
    )
