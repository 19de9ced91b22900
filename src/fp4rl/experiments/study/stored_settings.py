"""The settings that a result stores, and that must be the same when it is used again."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from fp4rl.experiments.study.plan import FinalEvaluation, StudyPlan, first_distillation_rate
from fp4rl.policy.optimizer import adapter_rate
from fp4rl.preparation import PrepareConfig
from fp4rl.train import TrainConfig
from fp4rl.train.config import AUTOMATIC, FIRST_DEFAULTS
from fp4rl.train.record import FREE_TO_CHANGE


def deciding_settings(config: TrainConfig | PrepareConfig) -> dict[str, Any]:
    """What decides an arm's result, apart from the seed, the start and the data. Version 1's defaults are left out."""
    left_out = FREE_TO_CHANGE - {"steps", "eval_samples", "eval_temperature", "other_columns"}
    left_out |= {"model", "backend"}
    defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(config)}
    settings = dataclasses.asdict(config) | {"static_scales": bool(config.static_scales)}
    if isinstance(config, TrainConfig):
        # A preparation's seed is a setting like any other.
        left_out.add("seed")
        defaults |= FIRST_DEFAULTS | {"reward": "math"}
        settings |= {name: "auto" for name in AUTOMATIC if settings[name] is None}
        if config.lora_rank:
            defaults["lr"] = None
    else:
        defaults |= {
            "recipe": FIRST_DEFAULTS["recipe"],
            "static_scales": False,
            "lr": first_distillation_rate(has_adapters=bool(config.lora_rank)),
        }
        if config.lr is None and config.distill_steps:
            settings["lr"] = "auto"
    chosen = {
        name: value
        for name, value in settings.items()
        if name not in left_out and value != defaults[name] and (name, value) != ("lr", None)
    }
    return dict(json.loads(json.dumps(chosen)))


def settings_of_arm(plan: StudyPlan, arm: str) -> dict[str, Any]:
    settings = deciding_settings(plan.arms[arm])
    if prepared := plan.preparations.get(arm):
        settings["prepare"] = deciding_settings(prepared)
    if arm in plan.untrained:
        settings["steps"] = 0
    if plan.final != FinalEvaluation():
        final = dataclasses.asdict(plan.final) | {"samples": list(plan.final.samples)}
        settings["final"] = {name: value for name, value in final.items() if value is not None}
    return settings


def as_the_first_release_stored(now: dict[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """With adapters, it left out both their default rate and that of full training."""
    rate = FIRST_DEFAULTS["lr"]
    if "lr" not in before and now.get("lr") in (rate, adapter_rate(rate)) and now.get("lora_rank"):
        now = {name: value for name, value in now.items() if name != "lr"}
    prepared = now.get("prepare")
    if isinstance(prepared, dict):
        full_rate = first_distillation_rate(has_adapters=False)
        stored = {name: value for name, value in prepared.items() if (name, value) != ("lr", full_rate)}
        # It did store the adapters' default rate if the study named it.
        if prepared.get("lora_rank") and "lr" not in prepared and "lr" in before.get("prepare", {}):
            stored["lr"] = first_distillation_rate(has_adapters=True)
        now = now | {"prepare": stored}
    return now
