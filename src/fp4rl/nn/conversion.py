"""Giving an existing model a recipe."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import torch

from fp4rl.backends import BackendName, layer_backend
from fp4rl.errors import UsageError, require, require_choice
from fp4rl.nn.coverage import coverage, describe_arithmetic
from fp4rl.nn.foreign_modules import BorrowedWeight, adapt, borrowed_weights
from fp4rl.nn.linear import Linear
from fp4rl.nn.store import Siblings
from fp4rl.nn.weight import QuantizedLayer
from fp4rl.recipes import Recipe, RecipeLike, assign_recipes, get_recipe
from fp4rl.recipes.assignment import matches, require_match

Model = TypeVar("Model", bound=torch.nn.Module)

_HEADS = ("lm_head", "head", "classifier", "score", "embed_out")
_DELTANET_GATES = ("in_proj_a", "in_proj_b")
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
)


class _Target(NamedTuple):
    owner: torch.nn.Module
    layer: Any
    """The owner itself, or a BorrowedWeight over one of its parameters."""


def _never_quantized(model: torch.nn.Module) -> set[str]:
    """The names of heads, routers and DeltaNet's gates."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    names = set()
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        beside_experts = any("expert" in child for child, _ in model.get_submodule(parent).named_children())
        is_router = "router" in name.split(".") or (beside_experts and leaf.endswith("gate"))
        if (
            is_router
            or leaf in (*_HEADS, *_DELTANET_GATES)
            or module is head
            or id(getattr(module, "weight", None)) in embeddings
        ):
            names.add(name)
    return names


def _holds_experts(name: str, module: torch.nn.Module) -> bool:
    is_named_so = "expert" in f"{name} {type(module).__name__}".lower()
    return is_named_so and any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))


def _targets(model: torch.nn.Module, exclude: Sequence[str]) -> dict[str, _Target]:
    skipped = _never_quantized(model)
    targets = {}
    unknown = []
    for name, module in model.named_modules():
        if name in skipped or isinstance(module, BorrowedWeight):
            continue
        if type(module) is torch.nn.Linear or isinstance(module, QuantizedLayer):
            targets[name] = _Target(module, module)
        elif borrowed := borrowed_weights(module):
            prefix = f"{name}." if name else ""
            for attribute, layer in borrowed.items():
                targets[name if attribute == "weight" else prefix + attribute] = _Target(module, layer)
        elif _holds_experts(name, module):
            unknown.append(name)
    for pattern in exclude:
        require_match("exclude", pattern, [*targets, *skipped, *unknown])
    for name in unknown:
        if not any(matches(name, pattern) for pattern in exclude):
            raise UsageError(
                f"{name} holds experts in a layout that convert does not know. Build it from GroupedLinear, or "
                f"leave it unquantized with exclude=[{name!r}]."
            )
    return {name: target for name, target in targets.items() if not any(matches(name, p) for p in exclude)}


def _link_siblings(model: torch.nn.Module) -> None:
    for parent in model.modules():
        children = dict(parent.named_children())
        for names in _SIBLINGS:
            layers = [child for child in map(children.get, names) if isinstance(child, Linear)]
            for recipe in {layer.recipe for layer in layers}:
                alike = Siblings([layer for layer in layers if layer.recipe == recipe])
                for layer in alike.layers:
                    layer.store.siblings = alike if len(alike.layers) > 1 else None
                    layer.store.replacements = alike.layers[0].store.replacements


def _install(targets: dict[str, _Target], recipes: dict[str, Recipe], backend: BackendName) -> None:
    for name, (_, layer) in targets.items():
        if type(layer) is torch.nn.Linear:
            # Changing the class keeps the parameters, their ties and the module's hooks.
            layer.__class__ = Linear
        layer.configure(recipes[name], backend, name)
    for owner in dict.fromkeys(owner for owner, layer in targets.values() if layer is not owner):
        layers = borrowed_weights(owner)
        chosen = {layer.attribute: layer for other, layer in targets.values() if other is owner}
        for attribute in layers.keys() - chosen.keys():
            layers[attribute].configure("bf16", backend, attribute)
        adapt(owner, layers | chosen)


def _summary(model: torch.nn.Module, recipe: Recipe, arithmetic: str) -> str:
    report = coverage(model)
    summary = f"fp4rl: {recipe.name}: {report}; {arithmetic}."
    if report.unquantized:
        summary += f" Unquantized: {', '.join(report.unquantized[:4])}"
    if len(report.unquantized) > 4:
        summary += ", ..."
    return summary


def convert(
    model: Model,
    recipe: RecipeLike = "nvfp4",
    *,
    exclude: Sequence[str] = (),
    backend: BackendName = "auto",
    quiet: bool = False,
) -> Model:
    """Make the model's linear layers and experts compute in `recipe`, in place, and print the coverage.

    Heads and routers are left alone, as are layers whose names match a pattern in `exclude`. Parameters and
    state dict keys do not change. If any layer is refused, the model is left as it was.
    """
    require(isinstance(model, torch.nn.Module), "model", type(model).__name__, "be a torch.nn.Module")
    require_choice("backend", backend, get_args(BackendName))
    recipe = get_recipe(recipe)
    targets = _targets(model, [exclude] if isinstance(exclude, str) else exclude)
    if not targets:
        raise UsageError(
            f"{type(model).__name__} has no linear layer that can be quantized, heads and routers aside."
        )
    recipes = assign_recipes(recipe, list(targets))
    for name, (_, layer) in targets.items():
        recipes[name].check_shape(name or "the model", layer.weight.shape[-1], layer.weight.shape[-2])
    device = next(iter(targets.values())).layer.weight.device
    arithmetic = describe_arithmetic(layer_backend(backend, device), recipe)
    _install(targets, recipes, backend)
    _link_siblings(model)
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            # Switches off the inference fast path, which reads the weights without calling their layers.
            module.activation_relu_or_gelu = 0
    if not quiet:
        print(_summary(model, recipe, arithmetic))
    return model
