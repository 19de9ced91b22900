"""The preparation that `train` and `export` make for themselves: whether it is due, and how large it is."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

from fp4rl.errors import UsageError
from fp4rl.json_files import read_json
from fp4rl.models import Source, read_config
from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.hub import EXPORT_FILE
from fp4rl.models.files.nvfp4 import is_nvfp4_checkpoint
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.memory import card_gib, distillation_gib
from fp4rl.recipes import Recipe, get_recipe
from fp4rl.tasks import Prompt

PrepareChoice = Literal["auto", "quick", "full", "none"]

# A preparation samples one prompt, and distils one step, for so many responses of the run that follows it.
RESPONSES_A_PROMPT = 8
_RESPONSES_A_STEP = 128
_TRIAL_RESPONSES = 256
_TRIAL_PROBLEMS = 8
_MOST_QUICK_PROBLEMS = 512
_LEAST_USEFUL_STEPS = 10
_LONG_PROMPT_TOKENS = 1024


def _has_four_bits(recipe: Recipe) -> bool:
    return recipe.kv_cache == "nvfp4" or any(part.weight.format == "nvfp4" for part in recipe.parts)


def _is_used_to_four_bits(source: Source) -> bool:
    """A model that we trained in more bits loses as much to rounding as a published one."""
    if any((folder / CALIBRATION_FILE).exists() for folder in (source.files, source.base)):
        return True
    recipe = stored_recipe(source.files)
    if recipe is None and (source.base / EXPORT_FILE).exists():
        # A BF16 export holds the weights of this recipe, decoded.
        recipe = get_recipe(read_json(source.base / EXPORT_FILE).get("recipe", "bf16"))
    return recipe is not None and _has_four_bits(recipe)


def is_due(choice: PrepareChoice, source: Source, recipe: Recipe) -> bool:
    """Refuses a preparation that was asked for and cannot be made."""
    if choice == "none":
        return False
    obstacle = None
    if not _has_four_bits(recipe):
        obstacle = f"recipe {recipe.name!r} has no 4-bit weights or cache to prepare for"
    elif is_nvfp4_checkpoint(source.base):
        obstacle = "the model is stored in NVFP4 already, so no BF16 model is left to learn from"
    elif choice == "full" and source.adapter:
        obstacle = "distilling would overwrite what the model's adapter has learned"
    if choice == "auto":
        return obstacle is None and not _is_used_to_four_bits(source)
    if obstacle:
        raise UsageError(f"prepare is {choice!r}, but {obstacle}. Remove --prepare.")
    return True


def _distillation_steps(responses: int) -> int:
    return min(max(responses // _RESPONSES_A_STEP, 1), PrepareConfig.distill_steps)


def level_for(choice: PrepareChoice, config: PrepareConfig, source: Source, responses: int) -> PrepareChoice:
    """`quick` or `full`, for a preparation that is due. Distilling pays where activations have four bits too."""
    is_w4a4 = any(part.activation.format == "nvfp4" for part in config.with_cache().parts)
    pays = is_w4a4 and _distillation_steps(responses) >= _LEAST_USEFUL_STEPS and not source.adapter
    if choice == "quick" or (choice == "auto" and not pays):
        return "quick"
    needed = distillation_gib(read_config(source.base), config, _LONG_PROMPT_TOKENS)
    available = card_gib(config)
    if needed <= available:
        return "full"
    if choice == "auto":
        return "quick"
    raise UsageError(
        f"prepare is 'full', but distilling needs {needed:.0f} GiB on one card, which has {available:.0f}. "
        "Use --prepare quick."
    )


def sized(
    config: PrepareConfig, level: PrepareChoice, source: Source, prompts: Sequence[Prompt], responses: int
) -> PrepareConfig:
    """In proportion to the run's number of `responses`, up to the sizes at which more gains little."""
    most_problems = PrepareConfig.problems if level == "full" else _MOST_QUICK_PROBLEMS
    # All trials get the same size, so that one which is made a little longer is the run that it would have been.
    wanted = _TRIAL_PROBLEMS if responses < _TRIAL_RESPONSES else responses // RESPONSES_A_PROMPT
    problems = min(wanted, most_problems)
    prompt_tokens = sum(len(prompt.ids) for prompt in prompts) / len(prompts)
    widest = max(linear.inputs for linear in read_config(source.base).projections.values())
    # With fewer tokens than a matrix has columns, their correlations are chance.
    has_enough_tokens = problems * (prompt_tokens + config.max_new_tokens) >= widest
    return dataclasses.replace(
        config,
        problems=problems,
        # Only a compensated base is stored, and an adapter that the user gives must lie over that.
        compensate="always" if has_enough_tokens or source.adapter else "never",
        distill_steps=_distillation_steps(responses) if level == "full" else 0,
        batch_size=min(config.batch_size, config.samples * problems),
    )


def repeated(prompts: Sequence[Prompt], config: PrepareConfig) -> list[Prompt]:
    """A small set's prompts come more than once, each time with another response."""
    usable = [prompt for prompt in prompts if prompt.ids] or [prompts[0]._replace(ids=(0,))]
    return usable * math.ceil(config.problems / len(usable))


def describe_plan(config: PrepareConfig) -> str:
    stages = ["calibration"]
    if config.compensates:
        stages.append("compensation")
    if config.distill_steps:
        stages.append(f"{config.distill_steps} steps of distillation")
    return f"Preparing the model for {config.recipe} on {config.problems:,} prompts: {', '.join(stages)}"
