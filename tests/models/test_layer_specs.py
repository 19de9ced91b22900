"""An architecture whose layers all differ needs nothing but its specifications."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.backends import PAGE_TOKENS, PackedLayout
from fp4rl.errors import UsageError
from fp4rl.export.gguf_layout import ARCHITECTURES as GGUF_ARCHITECTURES
from fp4rl.export.gguf_layout import check_model
from fp4rl.learner import Learner
from fp4rl.learner.memory import bytes_per_token
from fp4rl.models import Decoder, LoRA, ModelConfig, Pass, load_model, save_model
from fp4rl.models.architecture.architectures import ARCHITECTURES, Architecture
from fp4rl.models.architecture.specs import DenseMLPSpec, ExpertMLPSpec, RotarySpec
from fp4rl.models.initialization import train_tokenizer
from fp4rl.preparation.moments import measure_moments
from fp4rl.preparation.smoothing import smooth
from tests.learner.test_exact_mode import assert_zero_gap
from tests.support.adapters import with_random_b
from tests.support.compare import assert_same, relative_error
from tests.support.memory import bytes_saved_by
from tests.support.models import ARCHITECTURES as SMALL_MODELS
from tests.support.models import CPU
from tests.support.responses import random_texts

WIDTH = 96
STATED = {
    "model_type": "uneven",
    "vocab_size": 272,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 256,
}
TEXTS = random_texts(2, 24)


class Uneven(Architecture):
    def attention(self, index):
        first = super().attention(index)
        partial = RotarySpec({"rope_type": "default", "rope_theta": 50.0}, channels=32, amplitude=1.0)
        return [
            first,
            replace(first, query_heads=4, kv_heads=2, head_dim=64, rotary=partial, qkv_bias=True),
            replace(first, query_heads=3, head_dim=64, rotary=None, head_norm_eps=1e-5, fused_in_files=True),
        ][index]

    def mlp(self, index):
        return [
            super().mlp(index),
            ExpertMLPSpec(width=WIDTH, hidden=32, count=3, top_k=2, renormalize=True),
            DenseMLPSpec(width=WIDTH, hidden=64),
        ][index]

    def layer(self, index):
        layer = super().layer(index)
        if index == 2:
            return replace(layer, mlp_norm=replace(layer.mlp_norm, name="pre_feedforward_layernorm"))
        return layer


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "uneven", Uneven)
    return ModelConfig.from_dict(STATED)


def decoder(config, recipe, device=CPU):
    return Decoder(config, recipe, device).randomize(0, deviation=0.1)


def logprobs(model):
    return Learner(model).run(TEXTS).logprobs


def save(model, folder):
    save_model(model, train_tokenizer(["What is 1 + 2?"], 272), folder)
    return folder


def shapes_in(path, prefix):
    return {name.removeprefix(prefix): tuple(tensor.shape) for name, tensor in load_file(path).items()}


def saved_bytes(model, tokens):
    """By the forward pass alone."""
    return bytes_saved_by(lambda: model(torch.arange(tokens), Pass(PackedLayout([(0, [tokens])], CPU))))


def test_each_layers_tensors_are_named_saved_and_loaded(config, tmp_path):
    model = decoder(config, "nvfp4")
    shapes = shapes_in(save(model, tmp_path) / "model.safetensors", "model.layers.")
    wanted = {
        "0.self_attn.k_proj.weight": (128, WIDTH),
        "0.mlp.up_proj.weight": (160, WIDTH),
        "1.self_attn.q_proj.bias": (256,),
        "1.mlp.gate.weight": (3, WIDTH),
        "1.mlp.experts.2.down_proj.weight": (WIDTH, 32),
        "2.self_attn.qkv_proj.weight": (320, WIDTH),
        "2.self_attn.k_norm.weight": (64,),
        "2.pre_feedforward_layernorm.weight": (WIDTH,),
        "2.mlp.up_proj.weight": (64, WIDTH),
    }
    assert {name: shapes[name] for name in wanted} == wanted
    loaded = load_model(tmp_path, "nvfp4", CPU)
    assert loaded.config == config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same(logprobs(loaded), logprobs(model))


def test_adapters_fit_each_layer_and_come_back_from_their_files(config, tmp_path):
    base = save(decoder(config, "bf16"), tmp_path / "base")
    model = with_random_b(load_model(base, "nvfp4", CPU, lora=LoRA(2, targets=("k_proj", "down_proj"))))
    folder = save(model, tmp_path / "adapter")
    shapes = shapes_in(folder / "adapter_model.safetensors", "base_model.model.model.layers.")
    inputs = {name.removesuffix(".lora_A.weight"): shape[1] for name, shape in shapes.items() if "_A" in name}
    assert inputs == {
        "0.self_attn.k_proj": WIDTH,
        "0.mlp.down_proj": 160,
        "1.self_attn.k_proj": WIDTH,
        **{f"1.mlp.experts.{expert}.down_proj": 32 for expert in range(3)},
        "2.mlp.down_proj": 64,
    }
    assert model.adapters()["layers.1.self_attn.qkv_proj"].spans == (range(256, 384),)
    assert_same(logprobs(load_model(folder, "nvfp4", CPU)), logprobs(model))


def test_each_mixer_has_a_cache_of_its_own_shape(config):
    cache = Decoder(config, "bf16", CPU).new_cache()
    cache.grow(3)
    shapes = [layer.entries.shape for layer in cache.layers]
    assert shapes == [(3, 2, PAGE_TOKENS, 128), (3, 4, PAGE_TOKENS, 64), (3, 2, PAGE_TOKENS, 64)]
    assert cache.held_bytes == cache.bytes_for(3 * PAGE_TOKENS) == 3 * PAGE_TOKENS * 2 * (256 + 256 + 128)


def test_each_layer_rotates_by_its_own_tables_and_equal_ones_are_shared(config):
    twice = replace(config, layers=config.layers * 2)
    tables = [mixer.tables for mixer in Decoder(twice, "bf16", CPU).attentions()]
    assert [int(own.sin.any(0).sum()) for own in tables] == [64, 16, 0] * 2
    assert all(tables[index] is tables[index + 3] for index in range(3))


def assert_states_what_it_saves(config, layer):
    def saved_per_token(layers):
        model = decoder(replace(config, layers=layers), "bf16")
        # The difference between two lengths leaves out the weights.
        return (saved_bytes(model, 128) - saved_bytes(model, 64)) / 64

    measured = saved_per_token((layer, layer)) - saved_per_token((layer,))
    if getattr(layer.mixer, "is_gated", False):
        # The kernels keep attention's output, and the reference computes it again.
        measured += 2 * layer.mixer.query_heads * layer.mixer.head_dim
    assert layer.saved_bytes(bf16_inputs=True, recomputes_mlp=False) == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("index", range(3))
def test_a_specification_states_what_its_layer_saves(config, index):
    assert_states_what_it_saves(config, config.layers[index])


@pytest.mark.parametrize("architecture", ["qwen3.5-moe", "gemma3", "olmo3"])
def test_so_do_those_of_the_families_with_other_layers(architecture):
    config = ModelConfig.from_dict(SMALL_MODELS[architecture])
    for layer in config.layers:
        assert_states_what_it_saves(config, layer)


def test_the_estimate_sums_the_layers_and_has_room_to_run_the_largest(config):
    def estimate(layers, recompute):
        return bytes_per_token(Decoder(replace(config, layers=layers), "nvfp4", CPU), recompute)

    alike = [estimate((layer,) * 3, "none") for layer in config.layers]
    assert sum(alike) / 3 < estimate(config.layers, "none") < max(alike)
    assert estimate(config.layers, "layers") == max(
        estimate((layer,) * 3, "layers") for layer in config.layers
    )


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-fast", "nvfp4-hopper-kv4"])
def test_the_gap_is_zero(config, recipe, device):
    model = decoder(config, recipe, device)
    model.set_key_means(measure_moments(model, TEXTS).key_means)
    assert all(mixer.key_means.all() for mixer in model.attentions())
    assert_zero_gap(model, max_new_tokens=12)


@pytest.mark.parametrize("architecture", [None, "qwen3.5-moe"])
def test_smoothing_reaches_every_reader_of_every_norm(config, architecture):
    config = ModelConfig.from_dict(SMALL_MODELS[architecture]) if architecture else config
    model = decoder(config, "nvfp4")
    before = logprobs(model.twin("bf16"))
    for layer in model.projections().values():
        layer.store.input_moments = torch.randn(layer.weight.select(-2, 0).shape).mul(3).exp()
    smooth(model, range(len(model.layers)))
    gains = [gain for name, gain in model.named_parameters() if "layernorm" in name]
    assert len(gains) == 2 * len(config.layers) and all(gain.std() > 0.3 for gain in gains)
    # Only the roundings to BF16 have changed.
    assert relative_error(logprobs(model.twin("bf16")), before) < 0.01


def test_gguf_refuses_layers_that_differ(config, monkeypatch):
    monkeypatch.setitem(GGUF_ARCHITECTURES, "uneven", "llama")
    with pytest.raises(UsageError, match="layers that differ"):
        check_model(Decoder(config, "bf16", CPU))
