import dataclasses
import json

import pytest

from fp4rl.errors import UsageError
from fp4rl.recipes import Operand, get_recipe, recipe_names, register_recipe
from tests.support.models import random_decoder


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_is_immutable_and_survives_json(name):
    recipe = get_recipe(name).replace(overrides=(("o_proj", get_recipe("fp8")),))
    assert get_recipe(json.loads(json.dumps(dataclasses.asdict(recipe)))) == recipe
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.kv_cache = "fp8"


def test_a_users_recipe_changes_its_base(monkeypatch):
    monkeypatch.setattr(
        "fp4rl.recipes.registry._REGISTRY", {name: get_recipe(name) for name in recipe_names()}
    )
    register_recipe(
        {"name": "mine", "base": "nvfp4", "activation": "fp8", "weight": {"scales": "four_over_six"}}
    )
    assert get_recipe("mine").activation == Operand("fp8", "row")
    assert get_recipe("mine").weight == Operand("nvfp4", scales="four_over_six")
    with pytest.raises(UsageError, match="a different recipe has it"):
        register_recipe({"name": "nvfp4", "base": "fp8"})


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nvfp5", "Did you mean 'nvfp4'"),
        ({"wieght": "fp8"}, "Did you mean 'weight'"),
        ({"weight": {"format": "fp8", "scales": "fp8_exact"}}, "recipe.weight: scales"),
        ({"wgrad_gradient": {"hadamard": True}}, "both"),
        ({"base": "nvfp4", "dgrad_weight": {"format": "fp8", "source": "reused"}}, "E4M3"),
        ({"bf16_first": -1}, "bf16_first"),
        ({"overrides": "bf16"}, "patterns"),
    ],
)
def test_a_mistake_is_named(recipe, message):
    with pytest.raises(UsageError, match=message):
        get_recipe(recipe)


def test_the_decoder_assigns_by_transformers_names():
    recipe = {
        "base": "nvfp4",
        "bf16_first": 1,
        "bf16_attention": True,
        "overrides": {"layers.1.mlp.experts.down_proj": "fp8"},
    }
    model = random_decoder(recipe, "qwen3-moe")
    formats = {
        name: layer.recipe.weight.format
        for name, layer in model.quantized_layers()
        if layer.recipe.name != "bf16"
    }
    assert formats == {"layers.1.mlp.gate_up_proj": "nvfp4", "layers.1.mlp.down_proj": "fp8"}
    with pytest.raises(UsageError, match="one fused projection"):
        random_decoder({"base": "nvfp4", "overrides": {"v_proj": "bf16"}})
    with pytest.raises(UsageError, match=r"model\.layers\.0\.mlp\.down_proj has in_features = 232"):
        random_decoder("nvfp4", intermediate_size=232)
