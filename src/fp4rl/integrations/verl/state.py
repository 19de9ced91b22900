"""Where our engine stands in a verl job: its learning rate, and the checkpoint that it resumes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from verl.utils.torch_functional import get_constant_schedule_with_warmup, get_cosine_schedule_with_warmup

from fp4rl.errors import UsageError, require
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.files.source import Source, locate
from fp4rl.policy import PolicySettings
from fp4rl.policy.checkpoints import conflicting_recipe
from fp4rl.runs.progress import PROGRESS_FILE, damaged_file


def rate_schedule(optim: Any) -> Callable[[int], float]:
    """From the number of steps so far to a share of the learning rate, by verl's own schedules."""
    total = optim.total_training_steps
    dummy = torch.optim.SGD([torch.zeros(())])
    warmup = optim.lr_warmup_steps if optim.lr_warmup_steps > 0 else int(optim.lr_warmup_steps_ratio * total)
    if optim.lr_scheduler_type == "constant":
        schedule = get_constant_schedule_with_warmup(dummy, warmup)
    else:
        shape = {name: optim[name] for name in ("min_lr_ratio", "num_cycles", "zero_indexed_step")}
        schedule = get_cosine_schedule_with_warmup(dummy, warmup, total, **shape)
    share: Callable[[int], float] = schedule.lr_lambdas[0]
    return share


def source_of_checkpoint(folder: Path, config: PolicySettings) -> Source:
    """Refuses a checkpoint that is damaged, or that these settings would not continue."""
    fresh_start = "Set trainer.resume_from_path, or start anew in another trainer.default_local_dir"
    if not (folder / PROGRESS_FILE).exists():
        raise UsageError(f"{folder} is no whole checkpoint of fp4rl's engine. {fresh_start}.")
    if damaged := damaged_file(folder):
        raise UsageError(f"{damaged} is missing or damaged. {fresh_start}.")
    has_adapters = holds_adapter(folder)
    rule = f"be {'above 0' if has_adapters else '0'}, as it was for {folder}"
    require(has_adapters == bool(config.lora_rank or config.adapter), "lora_rank", config.lora_rank, rule)
    ours = config.recipes()[1]
    if theirs := conflicting_recipe(folder, ours):
        raise UsageError(
            f"fp4rl.recipe is {ours.name!r} with a cache in {ours.kv_cache}, but {folder} was trained in "
            f"{theirs.name!r} with one in {theirs.kv_cache}. To change it, start anew from that folder."
        )
    return locate(config.model, folder)._replace(needs_own_base=True) if has_adapters else locate(folder)
