"""Tokenizers, and checkpoints that must be refused."""

import json

import pytest
import torch
from tokenizers import processors

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.formats import quantize_nvfp4
from fp4rl.models import ModelConfig, load_model
from fp4rl.models.initialization import train_tokenizer
from tests.support.compare import assert_same
from tests.support.models import ARCHITECTURES, CPU, save_with_tokenizer, transformers_model
from tests.support.responses import sample, transcripts

CHAT = [[{"role": "user", "content": "ab"}]]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return save_with_tokenizer(transformers_model("qwen3"), tmp_path)


def test_one_bos_with_a_template_or_without():
    inner = train_tokenizer(["ab"] * 9, 300).inner
    inner.add_special_tokens({"bos_token": "<s>"})
    inner.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", inner.bos_token_id)]
    )
    inner.chat_template = (
        "{{ bos_token }}[{{ messages[0].content }}]{% if enable_thinking is false %}!{% endif %}"
    )
    tokenizer = Tokenizer(inner, {})

    def shown(**options):
        return tokenizer.decode(tokenizer.encode_prompts(CHAT, **options), special_tokens=True)

    assert shown() == ["<s>[ab]"]
    assert shown(options={"enable_thinking": False}) == ["<s>[ab]!"]
    assert shown(chat_template=False) == ["<s>ab"]
    with pytest.raises(UsageError, match="never reads it"):
        shown(options={"thinkin": False, "enable_thnking": False})
    inner.chat_template = None
    assert shown() == ["<s>ab"]


def test_every_stated_eos_counts(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    edit_json(folder / "config.json", eos_token_id=11)
    assert Tokenizer.load(folder).stop_ids == (0, 7, 9, 11)


def test_fused_projections_share_one_outer_scale(tmp_path):
    theirs = transformers_model("llama")
    layer = theirs.model.layers[0]
    layer.mlp.up_proj.weight.data *= 10
    layer.self_attn.v_proj.weight.data *= 10
    ours = load_model(save_with_tokenizer(theirs, tmp_path), "nvfp4", CPU).layers[0]
    for fused, small, large in [
        (ours.mlp.gate_up_proj, layer.mlp.gate_proj, layer.mlp.up_proj),
        (ours.self_attn.qkv_proj, layer.self_attn.q_proj, layer.self_attn.v_proj),
    ]:
        expected = quantize_nvfp4(small.weight, amax=large.weight.detach().abs().max())
        assert_same(fused.quantized_weight().amax, expected.amax)
        assert_same(fused.quantized_weight().codes[: len(small.weight)], expected.codes)


def test_the_sampler_loads_alone_without_master_weights(folder):
    alone = load_model(folder, "nvfp4", CPU, trainable=False)
    assert all(parameter.is_meta for parameter in alone.parameters() if parameter.dim() > 1)
    assert transcripts(sample(alone)) == transcripts(sample(load_model(folder, "nvfp4", CPU)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"layer_types": ["sliding_attention"]}, "length of the model's layer_types"),
        ({"rope_scaling": {"type": "mrope"}}, "rope_type is 'mrope'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_an_unsupported_feature_is_refused_by_name(changes, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig.from_dict(ARCHITECTURES["qwen3"] | changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", intermediate_size=320), "has shape"),
        (
            lambda folder: edit_json(folder / "config.json", num_hidden_layers=1),
            "does not have, such as model.layers.1",
        ),
        (
            lambda folder: edit_json(folder / "config.json", num_hidden_layers=3, layer_types=None),
            "lacks the tensor model.layers.2",
        ),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "never loaded"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(UsageError, match=message):
        load_model(folder, "nvfp4", torch.device("cpu"))
