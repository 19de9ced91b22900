"""An FP8 cache keeps four significant bits of each key, so a channel's large bias drowns what varies in it."""

from pathlib import Path

from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.hub import has_weights, read_config
from fp4rl.models.files.naming import pieces
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.recipes import Recipe

LARGE_KEY_BIAS = 16.0
"""From here on E4M3's steps are 2 or more, which is twice the spread of a key of unit variance."""


def key_biases(config: ModelConfig) -> list[str]:
    """Their names in a checkpoint."""
    biased = [name for name, linear in config.linears.items() if linear.bias]
    stored = (piece.name for name in biased for piece in pieces(config, f"{name}.bias"))
    return [name for name in stored if name.endswith((".k_proj.bias", ".qkv_proj.bias"))]


def has_large_key_bias(folder: Path) -> bool:
    """Without the weights, as in a dry run, any bias counts as large."""
    names = key_biases(read_config(folder))
    if not names or not has_weights(folder):
        return bool(names)
    reader = open_weights(folder)
    return any(reader.read(name).abs().max() >= LARGE_KEY_BIAS for name in names)


def with_accurate_cache(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe, with a BF16 cache if its own would spoil the keys of the model in `folder`."""
    if recipe.kv_cache != "bf16" and has_large_key_bias(folder):
        return recipe.replace(kv_cache="bf16")
    return recipe
