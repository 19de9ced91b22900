"""What `--recipe auto` and an unset cache or static scales stand for, in the commands that train."""

import torch

from fp4rl.nn.static_scales import obstacle_to_static_scales
from fp4rl.recipes import BF16, Recipe, get_recipe, recipe_names, register_recipe
from fp4rl.recipes.recipe import NON_MLP

W4A8 = "nvfp4-hopper-w4a8"
_FIRST_WITH_FP8 = (8, 9)


def default_recipe(device: torch.device) -> str:
    """A CPU emulates W4A8, so that a trial there computes what a run on an H100 would."""
    lacks_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) < _FIRST_WITH_FP8
    return "nvfp4-w4a16" if lacks_fp8 else W4A8


def obstacle_to_static_training(recipe: Recipe) -> str | None:
    quantized = [part for part in recipe.parts if (part.activation, part.weight) != (BF16, BF16)]
    return obstacle_to_static_scales(quantized or [recipe])


def static_recipe_near(own: Recipe | None) -> str:
    """For a model whose own recipe cannot take static scales. Attention that was in FP8 stays so."""
    return "nvfp4-mixed" if own and NON_MLP in dict(own.overrides) else "nvfp4"


def name_of_stored(recipe: Recipe) -> str:
    """A registered name for a model's own recipe. The cache's format is a setting of its own, and may differ."""
    if recipe.name not in recipe_names():
        return register_recipe(recipe).name
    if get_recipe(recipe.name).replace(kv_cache=recipe.kv_cache) == recipe:
        return recipe.name
    # Another recipe has its name, so it gets one from its contents.
    return register_recipe({"base": recipe}).name
