"""Precision policy as immutable data. Layers read it; backends compute."""

from fp4rl.recipes.assignment import assign_recipes
from fp4rl.recipes.operand import BF16, Operand
from fp4rl.recipes.recipe import CacheFormat, Recipe
from fp4rl.recipes.registry import RecipeLike, get_recipe, recipe_names, register_recipe

__all__ = [
    "BF16",
    "CacheFormat",
    "Operand",
    "Recipe",
    "RecipeLike",
    "assign_recipes",
    "get_recipe",
    "recipe_names",
    "register_recipe",
]
