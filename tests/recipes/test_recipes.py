import dataclasses
import json

import pytest

from fp4rl import convert
from fp4rl.errors import UsageError
from fp4rl.nn import coverage
from fp4rl.recipes import Operand, assign_recipes, get_recipe, recipe_names, register_recipe
from tests.support.models import random_decoder, transformers_model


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


def formats_under(recipe, names):
    return [part.weight.format for part in assign_recipes(get_recipe(recipe), names).values()]


def test_the_mixed_recipe_sets_mlps_and_experts_against_everything_else():
    in_mlps = [
        "model.language_model.layers.0.mlp.shared_expert.up_proj",
        "model.layers.0.block_sparse_moe.experts.3.w1",
        "layers.0.feed_forward.w2",
        "decoder.layers.0.fc1",
    ]
    others = [
        "model.language_model.layers.0.linear_attn.in_proj_z",
        "layers.0.mixer.out_proj",
        "h.0.attn.gate_proj",
    ]
    assert formats_under("nvfp4-mixed", in_mlps + others) == ["nvfp4"] * 4 + ["fp8"] * 3
    with pytest.raises(UsageError, match="sets MLPs apart"):
        formats_under("nvfp4-mixed", others)


@pytest.mark.parametrize(
    ("changes", "formats"),
    [
        ({"bf16_first": 1}, ["bf16", "bf16", "fp8", "nvfp4"]),
        ({"bf16_attention": True}, ["bf16", "nvfp4", "bf16", "nvfp4"]),
        ({"overrides": {"layers.1.mlp": "bf16"}}, ["fp8", "nvfp4", "fp8", "bf16"]),
        ({"overrides": {"non_mlp": "bf16", "layers.1.self_attn": "fp8"}}, ["bf16", "nvfp4", "fp8", "nvfp4"]),
    ],
)
def test_a_change_to_the_mixed_recipe_leaves_the_rest_of_it(changes, formats):
    names = [f"layers.{index}.{name}" for index in (0, 1) for name in ("self_attn.o_proj", "mlp.down_proj")]
    assert formats_under({"base": "nvfp4-mixed", **changes}, names) == formats


@pytest.mark.parametrize("architecture", ["qwen3-moe-mixed", "granite-moe"])
def test_convert_quantizes_as_many_weights_in_each_format_as_the_decoder(architecture, capsys):
    converted = convert(transformers_model(architecture), "nvfp4-mixed")
    counts = coverage(random_decoder("nvfp4-mixed", architecture)).by_format
    assert coverage(converted).by_format == counts and counts.keys() == {"nvfp4", "fp8"}
    assert "outside MLPs and experts, FP8" in capsys.readouterr().out
