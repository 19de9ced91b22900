"""Recipes by name, and recipes written as plain mappings."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.recipes.builtin import BUILTIN_RECIPES
from fp4rl.recipes.operand import Operand
from fp4rl.recipes.recipe import NON_MLP, OPERAND_FIELDS, Recipe

RecipeLike = str | Recipe | Mapping[str, Any]

_REGISTRY = {recipe.name: recipe for recipe in BUILTIN_RECIPES}


def recipe_names() -> list[str]:
    return list(_REGISTRY)


def register_recipe(recipe: Recipe | Mapping[str, Any]) -> Recipe:
    """Make a recipe available by its name. A name never changes its meaning."""
    recipe = get_recipe(recipe)
    if _REGISTRY.setdefault(recipe.name, recipe) != recipe:
        raise UsageError(f"name is {recipe.name!r}, but a different recipe has it. Choose another name.")
    return recipe


def get_recipe(recipe: RecipeLike) -> Recipe:
    """Resolve a name, or a mapping of Recipe's fields that changes the recipe named by its `base`."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        return _from_mapping(recipe)
    require_choice("recipe", recipe, _REGISTRY)
    return _REGISTRY[recipe]


def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _from_mapping(mapping: Mapping[str, Any]) -> Recipe:
    for key in mapping:
        require_choice("a key of recipe", key, ["base", *_field_names(Recipe)])
    changes = dict(mapping)
    base = get_recipe(changes.pop("base", "bf16"))
    changes.setdefault("description", "")
    for field in OPERAND_FIELDS:
        if field in changes:
            changes[field] = _changed_operand(field, getattr(base, field), changes[field])
    if "overrides" in changes:
        overrides = _parsed_overrides(changes["overrides"])
        if NON_MLP not in dict(overrides):
            # Sparing one more layer of a mixed recipe must not put its attention into four bits.
            overrides += tuple(pair for pair in base.overrides if pair[0] == NON_MLP)
        changes["overrides"] = overrides
    recipe = base.replace(**changes)
    if "name" in changes:
        return recipe
    return recipe.replace(name=f"{base.name}-custom-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:6]}")


def _changed_operand(field: str, base: Operand, changes: Any) -> Operand:
    if isinstance(changes, Operand):
        return changes
    if isinstance(changes, str):
        changes = {"format": changes}
    require(isinstance(changes, Mapping), f"recipe.{field}", changes, "be a format's name or a mapping")
    for key in changes:
        require_choice(f"a key of recipe.{field}", key, _field_names(Operand))
    if changes.get("format", base.format) != base.format:
        # Another format starts afresh: the old one's block and scale choices do not apply to it.
        base = Operand(outer="row" if field in ("activation", "dgrad_gradient") else "tensor")
    try:
        return dataclasses.replace(base, **changes)
    except UsageError as error:
        raise UsageError(f"recipe.{field}: {error}") from None


def _parsed_overrides(overrides: Any) -> tuple[tuple[str, Recipe], ...]:
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else overrides
    well_formed = isinstance(pairs, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs
    )
    require(well_formed, "recipe.overrides", overrides, "map layer-name patterns to recipes")
    return tuple((pattern, get_recipe(recipe)) for pattern, recipe in pairs)
