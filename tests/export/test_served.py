"""What each kind of card computes with an export, and what its readers are warned of."""

import json

import numpy as np
import pytest
import torch

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.served import load_export
from fp4rl.export.readers import adapter_warnings, reader_warnings, safe_format
from fp4rl.learner import Learner
from fp4rl.models import LoRA, load_model, locate, save_model
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.layouts import write_layout
from fp4rl.models.files.nvfp4 import DIALECTS, open_weights
from fp4rl.models.files.static_scales import set_static_amax
from tests.support.commands import results
from tests.support.compare import assert_same, relative_error
from tests.support.models import CPU, random_decoder

FEW = ("--data", "arithmetic:0-9", "--prompts", 4, "--max-new-tokens", 3, "--device", "cpu")


@pytest.mark.parametrize(("recipe", "computes"), [("nvfp4", ["W4A4", "W4A16"]), ("nvfp4-w4a8", ["W4A16"])])
def test_each_kind_of_card_has_its_measured_error(
    tiny_model, tmp_path, capsys, monkeypatch, recipe, computes
):
    scored, run = [], Learner.run
    monkeypatch.setattr(
        Learner, "run", lambda self, responses: run(self, scored.append(responses) or responses)
    )
    record = results(tmp_path, "export", tiny_model, "--recipe", recipe, "--out", tmp_path / "out", *FEW)
    printed, checked = capsys.readouterr().out, scored[-1]
    assert [way["computes"] for way in record["served"]] == computes
    assert record == json.loads((tmp_path / "out/fp4rl_export.json").read_text())
    assert (record["format_version"], record["gap_mean_abs"]) == (1, record["served"][0]["gap_mean_abs"])
    assert stored_recipe(tmp_path / "out").activation.format == ("nvfp4" if recipe == "nvfp4" else "bf16")
    trained, weights_alone = (
        Learner(load_model(tiny_model, name, CPU)).run(checked).logprobs for name in (recipe, "nvfp4-w4a16")
    )
    assert record["served"][-1]["gap_max_abs"] == (trained - weights_alone).abs().max() > 0
    for way in record["served"]:
        assert any(
            way["cards"] in line and f"{way['gap_mean_abs']:.4g}" in line for line in printed.splitlines()
        )


def test_trained_scales_need_no_data_and_no_calibration(tiny_model, tmp_path, capsys):
    model = load_model(tiny_model, "nvfp4", CPU)
    set_static_amax(model, dict.fromkeys(model.projections(), torch.tensor([21.0])))
    save_model(model, Tokenizer.load(tiny_model), tmp_path / "static")
    record = results(tmp_path, "export", tmp_path / "static", "--out", tmp_path / "out", *FEW[2:])
    assert [way["gap_max_abs"] > 0 for way in record["served"]] == [False, True]
    assert not record["calibration_tokens"] and "were trained with" in capsys.readouterr().out


def test_eight_bit_activations_on_hopper_keep_their_weights(tmp_path):
    model = random_decoder("nvfp4-hopper-w4a8")
    write_layout(tmp_path, model, "compressed-tensors", {})
    loaded = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False)
    for name, layer in loaded.projections().items():
        ours, theirs = layer.quantized_weight(), model.get_submodule(name).quantized_weight()
        assert torch.equal(ours.values.float(), 4 * theirs.values.float())
        # The file holds the outer scale's inverse.
        torch.testing.assert_close(4 * ours.scale, theirs.scale, rtol=3e-7, atol=0)


def outer_scales(model):
    stores = (layer.store for layer in model.projections().values())
    return torch.cat([torch.cat([store.buffers.scale.flatten(), store.input_amax]) for store in stores])


@pytest.fixture(params=DIALECTS)
def written(request, tmp_path):
    """The outer scales of a model with random input maxima, which is written to tmp_path."""
    model, generator = random_decoder("nvfp4", "qwen3-moe", num_hidden_layers=4), np.random.default_rng(0)
    for layer in model.projections().values():
        layer.store.input_amax = torch.tensor([generator.lognormal(2, 2)], dtype=torch.float32)
    maxima = {name: layer.store.input_amax for name, layer in model.projections().items()}
    write_layout(tmp_path, model, request.param, maxima)
    return outer_scales(model)


def test_outer_scales_come_back_but_for_their_last_bits(written, tmp_path):
    loaded = outer_scales(load_model(tmp_path, "nvfp4", CPU, trainable=False, static_scales=True))
    # Up to three FP32 roundings: into the file's form, its inverse, and back to a maximum.
    torch.testing.assert_close(loaded, written, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("kept", "parents"), [("layers.1", ["model.layers.1.mlp.experts"]), ("down_proj", [])]
)
def test_experts_in_bf16_are_ignored_as_a_whole(tmp_path, kept, parents):
    model = random_decoder({"base": "nvfp4-w4a16", "overrides": {kept: "bf16"}}, "qwen3-moe")
    write_layout(tmp_path, model, "modelopt", {})
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    assert [name for name in ignored if name.endswith("experts")] == parents


@pytest.mark.parametrize(
    ("architecture", "form", "kept", "readers"),
    [
        ("granite-moe", "compressed-tensors", "o_proj", ["transformers"]),
        ("granite-moe", "modelopt", "o_proj", []),
        ("granite-moe", "modelopt", "self_attn", ["vLLM"]),
        ("granite-moe", "bf16", "o_proj", []),
        ("qwen3", "compressed-tensors", "o_proj", []),
        ("qwen3-moe", "compressed-tensors", "o_proj", ["transformers"]),
        ("qwen3-moe", "compressed-tensors", "experts", []),
        ("qwen3-moe", "modelopt", "down_proj", ["vLLM"]),
        ("qwen3-moe", "modelopt", "o_proj", []),
    ],
)
def test_a_reader_that_would_fail_is_named(architecture, form, kept, readers):
    model = random_decoder({"base": "nvfp4", "overrides": {kept: "bf16"}}, architecture)
    assert [warning.split()[0] for warning in reader_warnings(form, model)] == readers


@pytest.mark.parametrize("architecture", ["qwen3-moe", "granite-moe"])
def test_transformers_does_misread_packed_experts(tmp_path, architecture):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    model = random_decoder("nvfp4-w4a16", architecture)
    write_layout(tmp_path, model, "compressed-tensors", {})
    held = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    (theirs,) = (held[key] for key in held if "layers.0" in key and key.endswith("experts.down_proj"))
    # Once this fails, the warning can go.
    assert (
        relative_error(theirs, model.backend.dequantize(model.layers[0].mlp.down_proj.quantized_weight()))
        > 0.5
    )


@pytest.mark.parametrize(
    ("architecture", "kept", "form", "refusal"),
    [
        ("qwen3", "o_proj", "compressed-tensors", None),
        ("qwen3-moe", "experts", "compressed-tensors", "conversion of the weights"),
        ("qwen3-moe", "o_proj", "modelopt", "mismatched_sizes"),
        ("qwen3-moe", "self_attn", "modelopt", "mismatched_sizes"),
        ("qwen3-moe", "down_proj", "bf16", None),
        ("granite-moe", "o_proj", "modelopt", "mismatched_sizes"),
        ("granite-moe", "experts", "compressed-tensors", None),
        ("granite-moe", "self_attn", "bf16", None),
    ],
)
def test_transformers_reads_the_default_format_rightly_or_refuses_it(
    tmp_path, architecture, kept, form, refusal
):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    model = random_decoder({"base": "nvfp4-w4a16", "overrides": {kept: "bf16"}}, architecture)
    assert safe_format(model) == form
    assert reader_warnings(form, model) == []
    write_layout(tmp_path, model, form, {})
    if refusal:
        with pytest.raises(RuntimeError, match=refusal):
            AutoModelForCausalLM.from_pretrained(tmp_path)
        return
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        # The first pass decodes the weights.
        theirs(torch.tensor([[1, 2]]))
    (held,) = (
        value
        for key, value in theirs.state_dict().items()
        if "layers.0" in key and key.removesuffix(".weight").endswith("down_proj")
    )
    assert torch.equal(held, model.backend.dequantize(model.layers[0].mlp.down_proj.quantized_weight()))


def test_transformers_refuses_granites_experts_when_nothing_else_is_quantized(tmp_path):
    from transformers import AutoModelForCausalLM

    model = random_decoder({"base": "nvfp4-w4a16", "overrides": {"self_attn": "bf16"}}, "granite-moe")
    write_layout(tmp_path, model, "modelopt", {})
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_command_writes_experts_for_modelopt_without_a_warning(tiny_moe, tmp_path, capsys):
    record = results(tmp_path, "export", tiny_moe, "--out", tmp_path / "out", *FEW)
    assert (record["format"], record["warnings"]) == ("modelopt", [])
    assert open_weights(tmp_path / "out").dialect == DIALECTS["modelopt"]
    assert ": modelopt, from the recipe nvfp4" in capsys.readouterr().out


@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize("unstacks", [True, False])
def test_granites_experts_load_one_by_one_or_stacked_as_in_older_exports(
    tmp_path, monkeypatch, form, unstacks
):
    if not unstacks:
        monkeypatch.setattr("fp4rl.models.files.layouts.unstacks_experts", lambda _: False)
    model = random_decoder("nvfp4-w4a16", "granite-moe", storage="packed")
    write_layout(tmp_path, model, form, {})
    stacked = "model.layers.0.block_sparse_moe.input_linear.weight"
    assert (stacked in open_weights(tmp_path).files) != unstacks
    loaded = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False, storage="packed")
    for name, layer in loaded.projections().items():
        ours, theirs = layer.quantized_weight(), model.get_submodule(name).quantized_weight()
        assert_same(ours.codes, theirs.codes)
        assert_same(ours.block_scales, theirs.block_scales)
        # compressed-tensors holds the outer scale's inverse.
        torch.testing.assert_close(ours.scale, theirs.scale, rtol=0 if form == "modelopt" else 3e-7, atol=0)


def test_under_an_adapter_experts_keep_bf16_activations_on_blackwell(tiny_moe, tmp_path, capsys):
    model = load_model(tiny_moe, "nvfp4", CPU, lora=LoRA(17, targets=("q_proj",)))
    save_model(model, Tokenizer.load(tiny_moe), tmp_path / "adapter")
    record = results(tmp_path, "export", tmp_path / "adapter", "--out", tmp_path / "out", *FEW)
    assert [way["computes"] for way in record["served"]] == ["W4A4, experts W4A16", "W4A16"]
    assert "--max-lora-rank 32" in record["warnings"][0] and "experts' activations" in capsys.readouterr().out
    layer = load_export(
        locate(tmp_path / "out"), record["served"][0]["computes"], CPU, model.backend, "auto"
    ).layers[0]
    assert layer.self_attn.o_proj.recipe.activation.format == "nvfp4"
    experts = layer.mlp.down_proj.recipe
    assert (experts.weight.format, experts.activation.format) == ("nvfp4", "bf16")


@pytest.mark.parametrize(
    ("architecture", "lora", "advice"),
    [
        ("qwen3-moe", LoRA(16), []),
        ("qwen3", LoRA(300), ["--max-lora-rank 320"]),
        ("qwen3", LoRA(513), ["--merge"]),
        ("granite-moe", LoRA(4), ["--enable-mixed-moe-lora-format"]),
        ("granite-moe", LoRA(4, targets=("self_attn",)), []),
    ],
)
def test_what_vllm_needs_for_an_adapter_is_said(architecture, lora, advice):
    model = random_decoder("bf16", architecture)
    model.add_adapters(lora, 0)
    assert all(part in warning for part, warning in zip(advice, adapter_warnings(model), strict=True))
