"""How much of a model is quantized."""

from collections import Counter
from dataclasses import dataclass

import torch

from fp4rl.backends import Backend
from fp4rl.nn.weight import QuantizedLayer
from fp4rl.recipes import Recipe
from fp4rl.recipes.recipe import NON_MLP


@dataclass(frozen=True)
class Coverage:
    total_parameters: int
    by_format: dict[str, int]
    """Parameters held in each format other than BF16."""
    recipes: dict[str, str]
    """The recipe's name for each layer that has one."""
    unquantized: list[str]
    """The matrices that keep their own precision."""
    static_scales: bool = False
    """Whether activations have one fixed scale for each layer."""

    @property
    def quantized_parameters(self) -> int:
        return sum(self.by_format.values())

    @property
    def share(self) -> float:
        return self.quantized_parameters / max(self.total_parameters, 1)

    def __str__(self) -> str:
        formats = ", ".join(f"{count:,} in {name.upper()}" for name, count in self.by_format.items())
        text = f"{self.share:.1%} of {self.total_parameters:,} weights quantized"
        if formats:
            text += f" ({formats})"
        if self.static_scales:
            text += "; static activation scales"
        return text


def describe_arithmetic(backend: Backend, recipe: Recipe) -> str:
    line = backend.arithmetic(recipe)
    if outside_mlps := dict(recipe.overrides).get(NON_MLP):
        line += f"; outside MLPs and experts, {backend.arithmetic(outside_mlps)}"
    return line


def coverage(model: torch.nn.Module) -> Coverage:
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}
    formats = {id(layer.parameter): layer.recipe.weight.format for layer in layers.values()}
    by_format: Counter[str] = Counter()
    unquantized = []
    of_adapters = {id(p) for layer in layers.values() if layer.low_rank for p in layer.low_rank.parameters()}
    parameters = {name: p for name, p in model.named_parameters() if id(p) not in of_adapters}
    for name, parameter in parameters.items():
        if formats.get(id(parameter), "bf16") != "bf16":
            by_format[formats[id(parameter)]] += parameter.numel()
        elif parameter.dim() > 1:
            unquantized.append(name)
    total = sum(parameter.numel() for parameter in parameters.values())
    recipes = {name: layer.recipe.name for name, layer in layers.items()}
    is_static = any(layer.store.input_amax is not None for layer in layers.values())
    return Coverage(total, dict(by_format), recipes, unquantized, is_static)
