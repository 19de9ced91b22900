"""A model in the arithmetic that a serving engine gives its export, which is seldom the one that it trained in."""

import torch

from fp4rl.backends import Backend
from fp4rl.models import Decoder, Source, load_model, read_config
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.network.decoder import WeightStorage
from fp4rl.recipes import BF16, Recipe, get_recipe

EXPERTS_IN_W4A16 = "W4A4, experts W4A16"
"""With any adapter, vLLM runs NVFP4 experts on Marlin, its only kernel for them that takes one."""
# What follows the NVFP4 layers' arithmetic in the name of a mixed export's. Ampere has no FP8 cores.
WITH_W8A8 = " + W8A8"
WITH_W8A16 = " + W8A16"


def weights_alone(recipe: Recipe, keeps_w8a8: bool = False) -> Recipe:
    """The same weights, with activations and cache in BF16. With `keeps_w8a8`, FP8 layers stay as they are."""
    overrides = tuple((pattern, weights_alone(inner, keeps_w8a8)) for pattern, inner in recipe.overrides)
    recipe = recipe.replace(kv_cache="bf16", overrides=overrides)
    if keeps_w8a8 and recipe.weight.format == "fp8":
        return recipe
    # The backward pass cannot reuse activations that are no longer quantized.
    return recipe.replace(activation=BF16, wgrad_activation=BF16, wgrad_gradient=BF16)


def rounds_only_weights(model: Decoder) -> bool:
    """Whether weights_alone() would change nothing that the model computes."""
    activations = {layer.recipe.activation for layer in model.projections().values()}
    return activations == {BF16} and model.recipe.kv_cache == "bf16"


def ways_to_serve(export: Source) -> list[str]:
    """What an engine may compute with an export, depending on its card. The first has BF16 activations."""
    recipe = stored_recipe(export.files) or get_recipe("bf16")
    if recipe.weight.format != "nvfp4":
        return ["BF16"]
    ways = ["W4A16"]
    if recipe.activation.format == "nvfp4":
        ways.append(EXPERTS_IN_W4A16 if export.adapter and read_config(export.base).experts else "W4A4")
    if any(part.weight.format == "fp8" for part in recipe.parts):
        return ["W4A16" + WITH_W8A16, *(way + WITH_W8A8 for way in ways)]
    return ways


def in_nvfp4_layers(computes: str) -> str:
    """The part of an arithmetic's name that is not about FP8 layers."""
    return computes.removesuffix(WITH_W8A8).removesuffix(WITH_W8A16)


def load_export(
    export: Source, computes: str, device: torch.device, backend: Backend, storage: WeightStorage
) -> Decoder:
    """`computes` is one of ways_to_serve(). Quantized activations take the static scales that an engine reads."""
    recipe = stored_recipe(export.files) or get_recipe("bf16")
    in_nvfp4 = in_nvfp4_layers(computes)
    if in_nvfp4 == "W4A16":
        recipe = weights_alone(recipe, keeps_w8a8=computes.endswith(WITH_W8A8))
    elif in_nvfp4 == EXPERTS_IN_W4A16:
        experts = ("experts", weights_alone(recipe.replace(overrides=())))
        recipe = recipe.replace(overrides=(*recipe.overrides, experts))
    return load_model(
        export, recipe, device, backend, False, storage, static_scales=True, trained_scales=in_nvfp4 == "W4A4"
    )
