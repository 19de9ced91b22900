"""Keys that a config.json leaves out, or that switch nothing on, mean what they mean to transformers."""

import json

import pytest
from transformers import AutoConfig

from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig, read_config
from fp4rl.models.files.checkpoint import write_config
from tests.support.models import ARCHITECTURES

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
FULL = {"layer_types": ["full_attention"] * 2}


def windows(config):
    return [layer.mixer.window for layer in config.layers]


def read_by_transformers(stated, folder):
    (folder / "config.json").write_text(json.dumps(stated))
    return AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_default_count_of_kv_heads_is_transformers_own(tmp_path, architecture):
    stated = ARCHITECTURES[architecture] | {"num_attention_heads": 64, "hidden_size": 2048}
    del stated["num_key_value_heads"]
    theirs = read_by_transformers(stated, tmp_path)
    assert ModelConfig.from_dict(stated).layers[-1].mixer.kv_heads == theirs.num_key_value_heads


@pytest.mark.parametrize(
    ("architecture", "changes", "slides"),
    [
        ("qwen2", WINDOW, False),
        ("qwen2", WINDOW | {"max_window_layers": 2}, False),
        ("qwen2", WINDOW | {"max_window_layers": 1}, True),
        ("qwen3", WINDOW | {"max_window_layers": 2}, False),
        ("qwen3", WINDOW | {"max_window_layers": 0}, True),
        ("qwen3", WINDOW | {"max_window_layers": 0} | FULL, False),
        ("smollm3", WINDOW | {"no_rope_layers": [1, 1]}, False),
        ("smollm3", {"use_sliding_window": True}, False),
        ("smollm3", WINDOW, True),
    ],
)
def test_a_window_goes_to_the_layers_that_transformers_gives_it(tmp_path, architecture, changes, slides):
    stated = ARCHITECTURES[architecture] | changes
    kinds = read_by_transformers(stated, tmp_path).layer_types
    assert ("sliding_attention" in kinds) == slides
    assert windows(ModelConfig.from_dict(stated)) == [
        8 if kind == "sliding_attention" else None for kind in kinds
    ]


def test_qwens_mixture_slides_whatever_its_other_keys_say():
    stated = ARCHITECTURES["qwen3-moe"] | WINDOW | FULL | {"max_window_layers": 2}
    assert windows(ModelConfig.from_dict(stated)) == [8, 8]


@pytest.mark.parametrize(("second", "window"), [("sliding_attention", 8), ("full_attention", None)])
def test_a_mistral_with_layer_types_is_the_same_once_transformers_has_saved_it(tmp_path, second, window):
    stated = ARCHITECTURES["mistral"] | {"sliding_window": 8, "layer_types": ["full_attention", second]}
    read_by_transformers(stated, tmp_path).save_pretrained(tmp_path / "saved")
    before = ModelConfig.from_dict(stated)
    assert read_config(tmp_path / "saved").layers == before.layers
    assert windows(before) == [None, window]


@pytest.mark.parametrize("architecture", ["gemma3", "olmo3", "qwen3.5"])
def test_the_pattern_of_layers_and_all_rotary_settings_are_the_same_in_both_spellings(tmp_path, architecture):
    stated = ARCHITECTURES[architecture] | {"layer_types": None, "num_hidden_layers": 13}
    read_by_transformers(stated, tmp_path).save_pretrained(tmp_path / "theirs")
    before = ModelConfig.from_dict(stated)
    assert len({layer.mixer for layer in before.layers}) == 2
    assert read_config(tmp_path / "theirs").layers == before.layers
    write_config(tmp_path, read_config(tmp_path / "theirs"))
    assert read_config(tmp_path).layers == before.layers
    assert (
        AutoConfig.from_pretrained(tmp_path).rope_parameters
        == AutoConfig.from_pretrained(tmp_path / "theirs").rope_parameters
    )


def test_olmos_flat_rope_parameters_are_its_full_layers_and_give_all_their_theta(tmp_path):
    older = ARCHITECTURES["olmo3"] | {"rope_theta": 700.0}
    flat = ARCHITECTURES["olmo3"] | {
        "rope_scaling": None,
        "rope_parameters": older["rope_scaling"] | {"rope_theta": 700.0},
    }
    config = ModelConfig.from_dict(flat)
    assert config.layers == ModelConfig.from_dict(older).layers
    write_config(tmp_path, config)
    by_kind = AutoConfig.from_pretrained(tmp_path).rope_parameters
    assert [(own["rope_type"], own["rope_theta"]) for own in by_kind.values()] == [
        ("yarn", 700),
        ("default", 700),
    ]


@pytest.mark.parametrize(
    ("stated", "missing"),
    [
        ({"model_type": "gpt_oss"}, "attention sinks"),
        ({"model_type": "gemma4", "text_config": {}}, "heads of 512"),
        ({"model_type": "glm4_moe_lite", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "nemotron_h", "ssm_state_size": 128}, "Mamba"),
        ({"model_type": "new"}, "its layer specification"),
    ],
)
def test_another_family_is_told_what_is_missing_and_where_else_to_go(stated, missing):
    with pytest.raises(UsageError, match=f"lacks {missing}.*fp4rl.convert or fp4rl.integrations.trl"):
        ModelConfig.from_dict(stated)
