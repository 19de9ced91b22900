"""Keys that a config.json leaves out, or that switch nothing on, mean what they mean to transformers."""

import json

import pytest
from transformers import AutoConfig

from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig, read_config
from tests.support.models import ARCHITECTURES

WINDOW = {"use_sliding_window": True, "sliding_window": 8}
FULL = {"layer_types": ["full_attention"] * 2}


def read_by_transformers(stated, folder):
    (folder / "config.json").write_text(json.dumps(stated))
    return AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_default_count_of_kv_heads_is_transformers_own(tmp_path, architecture):
    stated = ARCHITECTURES[architecture] | {"num_attention_heads": 64, "hidden_size": 2048}
    del stated["num_key_value_heads"]
    theirs = read_by_transformers(stated, tmp_path)
    assert ModelConfig.from_dict(stated).layers[0].mixer.kv_heads == theirs.num_key_value_heads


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
def test_a_window_is_refused_only_if_some_layer_takes_it(tmp_path, architecture, changes, slides):
    stated = ARCHITECTURES[architecture] | changes
    assert ("sliding_attention" in read_by_transformers(stated, tmp_path).layer_types) == slides
    if slides:
        with pytest.raises(UsageError, match="use_sliding_window"):
            ModelConfig.from_dict(stated)
    else:
        assert ModelConfig.from_dict(stated).max_positions >= 512


def test_qwens_mixture_slides_whatever_its_other_keys_say():
    with pytest.raises(UsageError, match="use_sliding_window"):
        ModelConfig.from_dict(ARCHITECTURES["qwen3-moe"] | WINDOW | FULL | {"max_window_layers": 2})


@pytest.mark.parametrize(("second", "positions"), [("sliding_attention", 8), ("full_attention", 512)])
def test_a_mistral_with_layer_types_is_the_same_once_transformers_has_saved_it(tmp_path, second, positions):
    stated = ARCHITECTURES["mistral"] | {"sliding_window": 8, "layer_types": ["full_attention", second]}
    read_by_transformers(stated, tmp_path).save_pretrained(tmp_path / "saved")
    before = ModelConfig.from_dict(stated)
    after = read_config(tmp_path / "saved")
    assert after.layers == before.layers
    assert after.max_positions == before.max_positions == positions
