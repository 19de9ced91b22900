"""Exports that hold FP8 layers beside NVFP4 ones."""

import json

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.backends import get_backend
from fp4rl.diagnostics.served import load_export, ways_to_serve
from fp4rl.errors import UsageError
from fp4rl.export import ExportConfig, export_model
from fp4rl.export.mixed_layout import algorithms
from fp4rl.export.readers import reader_warnings, refused_by_vllm, safe_format
from fp4rl.models import load_model, locate
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.preparation.costs import costliest_projections
from fp4rl.recipes import get_recipe
from tests.support.commands import results, status
from tests.support.compare import assert_same
from tests.support.mixed import FP8_BY_ROW, decoded_weights, write_mixed
from tests.support.models import CPU, random_decoder
from tests.support.responses import sample

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions", "ignore:You passed `quantization_config`")
FEW = (
    "--data",
    "arithmetic:0-9",
    "--prompts",
    4,
    "--max-new-tokens",
    3,
    "--device",
    "cpu",
    "--prepare",
    "none",
)
SPARED = {"base": "nvfp4-mixed", "overrides": {"layers.0.mlp": "fp8", "layers.1.self_attn.o_proj": "bf16"}}


@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("phi3", "nvfp4-mixed"),
        ("qwen3-moe", SPARED),
        ("granite-moe", "nvfp4-mixed"),
        ("qwen2", {"base": "nvfp4-mixed", "overrides": {"non_mlp": FP8_BY_ROW, "down_proj": "nvfp4-w4a16"}}),
    ],
)
def test_each_layer_comes_back_in_its_own_precision(tmp_path, architecture, recipe, form):
    model = random_decoder(recipe, architecture)
    write_mixed(tmp_path, model, form)
    loaded = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False)
    for name, layer in loaded.projections().items():
        original = model.get_submodule(name)
        assert (layer.recipe.activation, layer.recipe.weight) == (
            original.recipe.activation,
            original.recipe.weight,
        )
        ours, theirs = layer.quantized_weight(), original.quantized_weight()
        assert_same(ours.values, theirs.values)
        is_inverted = form == "compressed-tensors" and layer.recipe.weight.format == "nvfp4"
        torch.testing.assert_close(ours.scale, theirs.scale, rtol=3e-7 if is_inverted else 0, atol=0)


def test_the_command_measures_each_kind_of_card(tiny_model, tmp_path, capsys):
    record = results(
        tmp_path, "export", tiny_model, "--recipe", "nvfp4-mixed", "--out", tmp_path / "out", *FEW
    )
    computes = [way["computes"] for way in record["served"]]
    assert computes == ["W4A4 + W8A8", "W4A16 + W8A8", "W4A16 + W8A16"]
    assert (record["format"], record["warnings"]) == ("compressed-tensors", [])
    assert "Ampere has no FP8 cores" in capsys.readouterr().out

    export = locate(tmp_path / "out")
    assert ways_to_serve(export) == computes[::-1]
    layers = [load_export(export, way, CPU, get_backend("auto", CPU), "auto").layers[0] for way in computes]
    inputs = [
        [q.recipe.activation.format for q in (layer.mlp.down_proj, layer.self_attn.o_proj)]
        for layer in layers
    ]
    assert inputs == [["nvfp4", "fp8"], ["bf16", "fp8"], ["bf16", "bf16"]]
    assert layers[0].self_attn.o_proj.store.input_amax is None


def test_beside_w4a16_only_modelopts_fp8_needs_data(tiny_model, tmp_path):
    recipe = {"base": "nvfp4-w4a16", "name": "w4a16-spared", "overrides": {"o_proj": "fp8"}}

    def export(form):
        sizes = {"max_new_tokens": 3, "device": "cpu"}
        return export_model(
            ExportConfig(model=str(tiny_model), out=str(tmp_path / form), format=form, recipe=recipe, **sizes)
        )

    with pytest.raises(UsageError, match=r"FP8 in ModelOpt's dialect.*--data"):
        export("modelopt")
    record = export("compressed-tensors")
    assert [way["computes"] for way in record["served"]] == ["W4A16 + W8A8", "W4A16 + W8A16"]
    assert record["calibration_tokens"] == 0 and record["gap_mean_abs"] < record["served"][1]["gap_mean_abs"]


@pytest.mark.parametrize("base", ["nvfp4", "nvfp4-hopper-w4a8"])
def test_the_sparing_that_prepare_recommends_keeps_experts_whole(base):
    # A quarter of its projections is one, and only the experts' are quantized.
    student = random_decoder(
        {"base": base, "name": base, "bf16_attention": True}, "qwen3-moe", num_hidden_layers=1
    )
    teacher = student.twin("bf16")
    costs = costliest_projections(teacher, student, sample(teacher, [(5, 6, 7)], 2, 6))
    names = [entry["name"] for entry in costs["projections"]]
    assert sorted(names) == ["layers.0.mlp.down_proj", "layers.0.mlp.gate_up_proj"]
    assert refused_by_vllm(student.twin(get_recipe(costs["sparing_recipe"]))) is None


@pytest.mark.parametrize("static", [False, True])
def test_transformers_decodes_a_dense_models_weights(tmp_path, static):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    model = random_decoder(SPARED)
    for layer in model.projections().values():
        layer.store.input_amax = torch.tensor([21.0]) if static else None
    write_mixed(tmp_path, model, "compressed-tensors")
    assert (
        "model.layers.0.self_attn.q_proj.input_scale" in load_file(tmp_path / "model.safetensors")
    ) == static
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        # The first pass decodes the weights.
        theirs(torch.tensor([[1, 2]]))
    for name, ours in decoded_weights(model).items():
        # They round an FP8 layer's scale to BF16, and then the product.
        torch.testing.assert_close(theirs.get_parameter(name).float(), ours, rtol=2**-7, atol=0)
    # This way, it takes the first group's format for every layer.
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True)
        )


@pytest.mark.parametrize(
    ("recipe", "refusal"),
    [
        ("nvfp4-mixed", "mismatched_sizes"),
        ({"base": "nvfp4", "overrides": {"experts": "fp8"}}, "conversion of the weights"),
    ],
)
def test_transformers_refuses_the_default_format_of_mixed_experts(tmp_path, recipe, refusal):
    from transformers import AutoModelForCausalLM

    model = random_decoder(recipe, "qwen3-moe")
    if safe_format(model) == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    write_mixed(tmp_path, model, safe_format(model))
    with pytest.raises(RuntimeError, match=refusal):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.slow
def test_modelopt_derives_the_same_groups_from_our_list_of_layers(tmp_path):
    converter = pytest.importorskip("modelopt.torch.export.convert_hf_config")
    write_mixed(tmp_path, random_decoder(SPARED, "qwen3-moe"), "modelopt")
    ours = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    theirs = converter.convert_hf_quant_config_format(
        json.loads((tmp_path / "hf_quant_config.json").read_text())
    )
    assert ours["quantized_layers"]["model.layers.0.mlp.experts"] == {"quant_algo": "FP8"}
    for key in ("quant_algo", "quantized_layers", "ignore"):
        assert ours[key] == theirs[key]
    for name, group in theirs["config_groups"].items():
        assert sorted(ours["config_groups"][name]["targets"]) == group["targets"]
        assert group["weights"].items() <= ours["config_groups"][name]["weights"].items()


@pytest.mark.parametrize(
    ("architecture", "overrides", "default", "warned_in_modelopt"),
    [
        ("qwen3-moe", {}, "modelopt", []),
        ("qwen3-moe", {"non_mlp": FP8_BY_ROW}, "modelopt", ["SGLang 1.0.1 does"]),
        ("qwen3-moe", {"layers.0.mlp": FP8_BY_ROW}, "compressed-tensors", ["SGLang 1.0.1 and vLLM"]),
        ("qwen3-moe", {"layers.0.*.down_proj": "fp8"}, "bf16", ["vLLM"]),
        ("qwen3-moe", {"down_proj": "nvfp4-w4a16"}, "bf16", ["vLLM"]),
        ("granite-moe", {}, "bf16", ["vLLM"]),
    ],
)
def test_the_default_format_suits_vllm(architecture, overrides, default, warned_in_modelopt):
    model = random_decoder({"base": "nvfp4-mixed", "overrides": overrides}, architecture)
    assert safe_format(model) == default
    for warning, start in zip(reader_warnings("modelopt", model), warned_in_modelopt, strict=True):
        assert warning.startswith(start)


@pytest.mark.parametrize("other", [{"weight": "fp8"}, {"weight": "mxfp8", "activation": "mxfp8"}])
def test_a_layer_that_no_dialect_holds_is_refused(other):
    model = random_decoder({"base": "nvfp4", "overrides": {"o_proj": other}})
    with pytest.raises(UsageError, match="beside those W8A8"):
        algorithms(model, "compressed-tensors")


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [(), ("--lora-rank", 2)])
@pytest.mark.usefixtures("every_stage_helps")
def test_the_recipe_goes_through_every_command(tiny_model, tmp_path, adapters):
    common = ("--data", "arithmetic:0-9", "--device", "cpu")
    short = (*common, "--max-new-tokens", 4)
    warm, prepared, run, out = (tmp_path / name for name in ("warm", "prepared", "run", "out"))
    assert (
        status(
            "warmstart",
            "--model",
            tiny_model,
            "--recipe",
            "nvfp4-mixed",
            "--steps",
            2,
            "--out",
            warm,
            *common,
        )
        == 0
    )
    sizes = ("--problems", 16, "--distill-steps", 2, "--batch-size", 4, "--static-scales")
    assert status("prepare", "--model", warm, "--out", prepared, *sizes, *adapters, *short) == 0
    sizes = ("--steps", 2, "--prompts-per-step", 4, "--group-size", 4)
    assert status("train", "--model", prepared, "--out", run, *sizes, *short) == 0
    assert [json.loads(row)["gap_max_abs"] for row in (run / "metrics.jsonl").read_text().splitlines()] == [
        0,
        0,
    ]
    record = results(tmp_path, "export", run, "--out", out, *short)
    assert (record["recipe"]["name"], record["gap_max_abs"]) == ("nvfp4-mixed", 0)
    if adapters:
        merge = ("--merge", "--format", "modelopt", "--allow-lossy-merge")
        assert status("export", run, "--out", tmp_path / "merged", *merge, *short) == 0
        assert stored_recipe(tmp_path / "merged").name == "nvfp4-mixed-as-stored"
    assert results(tmp_path, "eval", "--model", out, *short)["recipe"] == "nvfp4-mixed-as-stored"
    assert results(tmp_path, "mismatch", "--model", warm, "--recipe", "nvfp4-mixed", "--prompts", 2, *short)[
        "rows"
    ]
