"""Which recipe each layer of a model gets."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from fp4rl.errors import UsageError, suggestion
from fp4rl.recipes.recipe import Recipe
from fp4rl.recipes.registry import get_recipe

_DEPTH = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)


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
    for pattern, _ in recipe.overrides:
        require_match("recipe.overrides", pattern, names)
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
        for pattern, override in recipe.overrides:
            if matches(name, pattern):
                return override
        kept = depths.get(name) in kept_depths or (recipe.bf16_attention and _ATTENTION.search(name))
        return get_recipe("bf16") if kept else recipe

    return {name: choose(name) for name in names}
