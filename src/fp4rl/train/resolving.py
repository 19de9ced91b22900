"""From the settings that a user gave to those that a run stores: every automatic choice made, and paths absolute."""

import dataclasses
from typing import Any, TypeVar

from fp4rl.errors import required
from fp4rl.models.files.hub import read_config
from fp4rl.models.settings import absolute
from fp4rl.policy.objective import try_loss
from fp4rl.policy.optimizer import default_rate
from fp4rl.policy.ranks.world import rank_device
from fp4rl.runs import RunFolder
from fp4rl.tasks.data.sources import absolute_data
from fp4rl.train.config import AUTOMATIC, FIRST_DEFAULTS, TrainConfig, default_decay_steps
from fp4rl.train.preparing import chosen_level
from fp4rl.train.record import has_default_decay, stored_settings

Config = TypeVar("Config", bound=TrainConfig)


def _absolute_code(name: str) -> str:
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        return str(absolute(name))
    return f"{absolute(file)}:{function}" if file.endswith(".py") else name


def with_stored_choices(config: Config, run: RunFolder) -> Config:
    """What the config leaves open is as it was when the run began, whatever the defaults are now."""
    stored = stored_settings(run)
    choices = {name: stored[name] for name, value in AUTOMATIC.items() if getattr(config, name) == value}
    if not config.allow_changes:
        # A program that left these to the first release's defaults now gives other values.
        kept = (name for name, first in FIRST_DEFAULTS.items() if stored[name] == first)
        choices |= {
            name: stored[name] for name in kept if getattr(config, name) == getattr(TrainConfig, name)
        }
    config = dataclasses.replace(config, **choices)
    same_recipes = (config.recipe, config.sampler_recipe) == (stored["recipe"], stored["sampler_recipe"])
    if same_recipes and config.kv_cache is None:
        config = dataclasses.replace(config, kv_cache=stored["kv_cache"])
    if (
        config.epochs is None
        and has_default_decay(stored["steps"], stored["decay_steps"])
        and config.decay_steps == stored["decay_steps"]
    ):
        # A run that is made longer decays at its new end.
        config = dataclasses.replace(config, decay_steps=default_decay_steps(config.steps))
    return config


def resolved(config: Config, weights: bool = True) -> Config:
    """All but max_new_tokens, which takes the model's samples. Without `weights`, none are downloaded.

    With `epochs`, what follows from the number of steps is left to a second call, once the data has given them.
    """
    required("model", config.model or config.adapter)
    run = RunFolder(config.out or "")
    device, backend = dataclasses.replace(config, device=rank_device(config.device)).hardware()
    rewards = tuple(map(_absolute_code, config.rewards))
    changes: dict[str, Any] = {
        "model": absolute(config.model),
        "adapter": absolute(config.adapter),
        "teacher": absolute(config.teacher),
        "data": absolute_data(config.data),
        "eval_data": absolute_data(config.eval_data),
        "reward": rewards[0] if len(rewards) == 1 else rewards,
        "tools": tuple(map(_absolute_code, config.tools)),
        "environment": config.environment and _absolute_code(config.environment),
        "loss": _absolute_code(config.loss),
        "resume": config.resume or (config.resume_if_exists and run.exists()),
        "backend": backend.name,
        "device": str(device),
    }
    config = dataclasses.replace(config, **changes)
    try_loss(config, device)
    is_resumed = config.resume and run.exists()
    if is_resumed:
        config = with_stored_choices(config, run)
    config = config.chosen(weights)
    if config.lr is None:
        source = config.origin(weights=False)
        rate = default_rate(read_config(source.base), has_adapters=bool(config.lora_rank or source.adapter))
        config = dataclasses.replace(config, lr=rate)
    level = config.prepare if is_resumed and run.checkpoints() else chosen_level(config)
    if config.epochs is not None:
        return dataclasses.replace(config, prepare="none") if level == "none" else config
    schedule = config.schedule()
    return dataclasses.replace(
        config, warmup_steps=schedule.warmup_steps, decay_steps=schedule.decay_steps, prepare=level
    )
