"""Which recipe each layer of a model gets."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from fp4rl.errors import UsageError, suggestion
from fp4rl.recipes.recipe import NON_MLP, Recipe
from fp4rl.recipes.registry import get_recipe

_DEPTH = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_MLP = re.compile(r"mlp|expert|ffn|feed_?forward|\b(fc[12]|linear[12]|(gate|up|down)_proj)\b", re.IGNORECASE)


def is_in_mlp(name: str) -> bool:
    """Whether a layer is part of an MLP or an expert, shared ones included."""
    return bool(_MLP.search(name)) and not _ATTENTION.search(name)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches some run of the name's dotted parts, as "layers.0" or "*_proj" do."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def require_match(field: str, pattern: str, names: Sequence[str]) -> None:
    if not any(matches(name, pattern) for name in names):
        parts = {part for name in names for part in name.split(".")}
        example = f" One of them is {names[0]!r}." if names else ""
        raise UsageError(
            f"{field} holds the pattern {pattern!r}, but it matches no layer that can be quantized."
            f"{example}{suggestion(pattern, parts)}"
        )


def assign_recipes(recipe: Recipe, names: Sequence[str]) -> dict[str, Recipe]:
    """A recipe for each named layer. A layer's depth is the first number among the parts of its name."""
    by_pattern = [pair for pair in recipe.overrides if pair[0] != NON_MLP]
    for pattern, _ in by_pattern:
        require_match("recipe.overrides", pattern, names)
    outside_mlps = dict(recipe.overrides).get(NON_MLP)
    if outside_mlps and not any(map(is_in_mlp, names)):
        raise UsageError(
            f"recipe {recipe.name!r} sets MLPs apart, but no layer's name holds 'mlp', 'expert', 'ffn' or the like. "
            "Start from 'nvfp4', and name the other layers in overrides."
        )
    depths = {name: int(found[1]) for name in names if (found := _DEPTH.search(name))}
    ordered = sorted(set(depths.values()))
    if (recipe.bf16_first or recipe.bf16_last) and not ordered:
        raise UsageError("bf16_first or bf16_last is set, but no layer's name holds a number. Use overrides.")
    if recipe.bf16_attention and not any(map(_ATTENTION.search, names)):
        raise UsageError(
            "bf16_attention is true, but no layer's name holds 'attn' or 'attention'. Use overrides."
        )
    kept_depths = {*ordered[: recipe.bf16_first], *ordered[::-1][: recipe.bf16_last]}

    def choose(name: str) -> Recipe:
        for pattern, override in by_pattern:
            if matches(name, pattern):
                return override
        if depths.get(name) in kept_depths or (recipe.bf16_attention and _ATTENTION.search(name)):
            return get_recipe("bf16")
        return outside_mlps if outside_mlps and not is_in_mlp(name) else recipe

    return {name: choose(name) for name in names}
