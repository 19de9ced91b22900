"""fp4rl recipes"""

import dataclasses
from collections.abc import Sequence

import tyro

from fp4rl.cli.options import parse, write_json
from fp4rl.cli.output_files import check_writable
from fp4rl.cli.terminal import say, show_table
from fp4rl.recipes import Recipe, get_recipe, recipe_names
from fp4rl.recipes.recipe import NON_MLP

_PRODUCTS = {
    "activation": "forward",
    "weight": "forward",
    "dgrad": "input gradient",
    "wgrad": "weight gradient",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """List the precision recipes, or describe one."""

    name: tyro.conf.Positional[str | None] = None
    json: str | None = None
    """Also write the recipes to this file, in the form that a config file takes."""


def _summary(recipe: Recipe) -> list[str]:
    formats = [operand.format for operand in (recipe.weight, recipe.activation, recipe.dgrad_gradient)]
    exact = "no" if recipe.obstacle_to_exactness else "yes"
    return [recipe.name, *(name.upper() for name in (*formats, recipe.kv_cache)), exact, recipe.description]


def _describe(recipe: Recipe) -> None:
    operands = recipe.operands.items()
    rows = [(_PRODUCTS[field.partition("_")[0]], field, operand.describe()) for field, operand in operands]
    show_table(["Product", "Operand", "Quantization"], rows, f"{recipe.name}: {recipe.description}")
    for pattern, override in recipe.overrides:
        layers = "Layers outside MLPs and experts" if pattern == NON_MLP else f"Layers that match {pattern}"
        say(f"{layers}: the recipe {override.name}")
    obstacle = recipe.obstacle_to_exactness
    say(f"KV cache: {recipe.kv_cache.upper()}")
    say(f"Needs --no-exact: {obstacle}." if obstacle else "Runs in exact mode.")


def main(arguments: Sequence[str]) -> None:
    options = parse(Options, "recipes", arguments)
    check_writable(options, "json")
    recipes = [get_recipe(name) for name in ([options.name] if options.name else recipe_names())]
    if options.name:
        _describe(recipes[0])
    else:
        headers = ["Recipe", "Weights", "Activations", "Backward", "KV cache", "Exact", "About"]
        show_table(headers, map(_summary, recipes))
    write_json(options.json, {recipe.name: dataclasses.asdict(recipe) for recipe in recipes})
