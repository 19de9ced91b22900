import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.export import ExportConfig, export_model
from fp4rl.export.calibration import calibrate
from fp4rl.formats import quantize_nvfp4
from fp4rl.learner import Learner
from fp4rl.models import load_model
from fp4rl.models.files.checkpoint import split_parameters, stored_recipe
from fp4rl.models.files.layouts import write_layout
from fp4rl.models.files.nvfp4 import DIALECTS, StoredWeight
from tests.support.commands import results, status
from tests.support.compare import relative_error
from tests.support.models import CPU, random_decoder, save_with_tokenizer, transformers_model
from tests.support.responses import sample

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
BLOCK = torch.tensor([[0.5, 1, 0, 1.5, 2, 3, 4, 6, -0.5, -1, 0, -1.5, -2, -3, -4, -6]])


@pytest.fixture
def exported(tmp_path):
    def exported(architecture="qwen3", recipe="nvfp4", form="compressed-tensors", device=CPU):
        """The model as the sampler holds it, the export's folder, and its record."""
        trained = transformers_model(architecture)
        for parameter in trained.parameters():
            # Trained masters are not BF16 numbers, whose decoded values can lie exactly between two others.
            parameter.data *= 1 + 1e-3 * torch.randn_like(parameter)
        source = save_with_tokenizer(trained, tmp_path / "source")
        sizes = {"prompts": 8, "max_new_tokens": 8, "data": "arithmetic", "device": str(device)}
        config = ExportConfig(
            model=str(source), out=str(tmp_path / "out"), format=form, recipe=recipe, prepare="none", **sizes
        )
        return load_model(source, recipe, device), tmp_path / "out", export_model(config)

    return exported


def sampler_weights(model):
    """In BF16, under the checkpoint's names."""
    decoded = {
        f"{n}.weight": model.backend.dequantize(layer.quantized_weight())
        for n, layer in model.quantized_layers()
    }
    return dict(split_parameters(model.config, decoded.items()))


def test_one_block_by_hand_in_both_dialects():
    weight = quantize_nvfp4(BLOCK)
    ours, theirs = (dict(dialect.tensors("w", weight, None)) for dialect in DIALECTS.values())
    assert ours["w.weight_packed"][0, 0] == theirs["w.weight"][0, 0] == 0x21
    assert ours["w.weight_scale"].float() == 448
    assert ours["w.weight_global_scale"].tolist() == [448]
    assert theirs["w.weight_scale_2"] == torch.tensor(1 / 448) and theirs["w.weight_scale_2"].shape == ()
    decoded = StoredWeight(
        theirs["w.weight"], theirs["w.weight_scale"], theirs["w.weight_scale_2"][None]
    ).decoded()
    assert torch.equal(decoded.bfloat16(), BLOCK.bfloat16())


@pytest.mark.parametrize("form", DIALECTS)
@pytest.mark.parametrize("architecture", ["llama3-tied", "qwen2", "qwen3-moe-mixed", "granite-moe", "phi3"])
def test_weights_alone_convert_without_error(exported, architecture, form, device):
    model, out, record = exported(architecture, "nvfp4-w4a16", form, device)
    torch.testing.assert_close(
        sampler_weights(load_model(out, stored_recipe(out), device, trainable=False)),
        sampler_weights(model),
        rtol=0,
        atol=0,
    )
    # A reciprocal outer scale can move the last bit of an FP32 product, and so flip a rare BF16 rounding.
    assert record["gap_max_abs"] <= (0 if form == "modelopt" else 0.05)


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-w4a16", "nvfp4-hopper", "nvfp4-4over6"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_compressed_tensors_decodes_the_samplers_weights(exported, architecture, recipe):
    compressed_tensors = pytest.importorskip("compressed_tensors")
    model, out, _ = exported(architecture, recipe)
    stated = json.loads((out / "config.json").read_text())["quantization_config"]
    scheme = compressed_tensors.QuantizationConfig.model_validate(stated).config_groups["group_0"]
    reader = compressed_tensors.BaseCompressor.get_value_from_registry(stated["format"])
    tensors, wanted = load_file(out / "model.safetensors"), sampler_weights(model)
    modules = [name.removesuffix(".weight_packed") for name in tensors if name.endswith("weight_packed")]
    assert len(modules) == (14 if architecture == "qwen3" else 44)
    for module in modules:
        state = {
            key: tensors[f"{module}.{key}"]
            for key in ("weight_packed", "weight_scale", "weight_global_scale")
        }
        assert torch.equal(reader.decompress(state, scheme)["weight"].bfloat16(), wanted[f"{module}.weight"])
        assert state["weight_scale"].float().min() >= 2**-6
    kinds = ["weight"] if recipe == "nvfp4-w4a16" else ["weight", "input"]
    for kind in kinds:
        scales = {float(tensors[f"model.layers.0.self_attn.{x}_proj.{kind}_global_scale"]) for x in "qkv"}
        assert len(scales) == 1


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_modelopt_decodes_the_samplers_weights(exported, architecture):
    NVFP4QTensor = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    model, out, _ = exported(architecture, "nvfp4-hopper", "modelopt")
    tensors, wanted = load_file(out / "model.safetensors"), sampler_weights(model)
    modules = [name.removesuffix(".input_scale") for name in tensors if name.endswith("input_scale")]
    assert len(modules) == (14 if architecture == "qwen3" else 44)
    for module in modules:
        weight = wanted[f"{module}.weight"]
        scales = {
            "scale": tensors[f"{module}.weight_scale"],
            "double_scale": tensors[f"{module}.weight_scale_2"],
        }
        packed = NVFP4QTensor(weight.shape, torch.float32, tensors[f"{module}.weight"])
        assert torch.equal(packed.dequantize(block_sizes={-1: 16}, **scales).bfloat16(), weight)
    inner = json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    assert inner.keys() == {"quant_algo", "group_size", "kv_cache_quant_algo", "exclude_modules"}
    assert ("model.layers.0.mlp.gate" in inner["exclude_modules"]) == (architecture == "qwen3-moe")


def read_by_transformers(out, form):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    options = {} if form == "bf16" else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    return AutoModelForCausalLM.from_pretrained(out, **options).state_dict()


DROPS_OUTER_SCALES = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="transformers 5.27 drops the outer scales of packed experts"
)


@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("qwen3", "compressed-tensors"),
        pytest.param("qwen3-moe", "compressed-tensors", marks=DROPS_OUTER_SCALES),
        ("granite-moe", "bf16"),
    ],
)
def test_transformers_loads_the_samplers_mlps(exported, architecture, form):
    model, out, _ = exported(architecture, form=form)
    theirs = read_by_transformers(out, form)
    for index, layer in enumerate(model.layers):
        (key,) = (key for key in theirs if f"layers.{index}." in key and "down_proj" in key)
        assert torch.equal(theirs[key], model.backend.dequantize(layer.mlp.down_proj.quantized_weight()))


@pytest.mark.parametrize(
    ("architecture", "form"),
    [("qwen3", "compressed-tensors"), ("qwen3-moe", "compressed-tensors"), ("granite-moe", "bf16")],
)
def test_transformers_loads_the_samplers_attention_and_tokenizer(exported, architecture, form):
    from transformers import AutoTokenizer

    model, out, _ = exported(architecture, form=form)
    name = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(read_by_transformers(out, form)[name], sampler_weights(model)[name])
    assert AutoTokenizer.from_pretrained(out).chat_template


@pytest.mark.slow
@pytest.mark.parametrize("form", ["compressed-tensors", "bf16"])
@pytest.mark.parametrize("architecture", ["mistral", "granite", "smollm3", "phi3", "phi4-mini"])
def test_transformers_loads_every_weight_of_other_dense_families(exported, architecture, form):
    model, out, _ = exported(architecture, form=form)
    theirs = read_by_transformers(out, form)
    assert [
        name for name, ours in sampler_weights(model).items() if not torch.equal(ours, theirs[name])
    ] == []


def test_transformers_quantizes_inputs_as_we_do_with_static_scales(tiny_model, tmp_path):
    pytest.importorskip("compressed_tensors")
    from transformers import AutoModelForCausalLM

    out = tmp_path / "out"
    record = results(
        tmp_path, "export", tiny_model, "--recipe", "nvfp4", "--data", "arithmetic:0-9", "--out", out
    )
    static = load_model(out, stored_recipe(out), CPU, trainable=False, static_scales=True)
    theirs, seen = AutoModelForCausalLM.from_pretrained(out), {}
    prompts = Tokenizer.load(out).encode([f"What is {a} + {b}?\n" for a in range(10) for b in range(10)])
    responses = sample(static, prompts, 1, 2, 1.0, stop_ids=())
    ids = torch.tensor([[*response.prompt_ids, *response.token_ids] for response in responses])
    their_layer = theirs.model.layers[0].mlp.down_proj
    their_layer.register_forward_pre_hook(lambda _, x: seen.update(x=x[0]))
    with torch.no_grad():
        scored = theirs(ids).logits[:, -3:-1].float().log_softmax(-1).gather(2, ids[:, -2:, None])[..., 0]
        others = [load_model(out, recipe, CPU, trainable=False) for recipe in ("nvfp4", "nvfp4-w4a16")]
        layers = [model.layers[0].mlp.down_proj for model in (static, *others)]
        # In BF16 their quantizer moves up to 2% of the codes. In FP32 only the rounding of BF16 tensors is left.
        x = seen["x"].flatten(0, 1)
        below, above = (their_layer.float()(x.float() * factor) for factor in (1 - 1e-6, 1 + 1e-6))
        # A value halfway between two codes or scales goes either way, by the order of the divisions.
        has_no_tie = (below == above).all(1)
        assert has_no_tie.float().mean() > 0.9
        x, y = x[has_no_tie], above[has_no_tie]
        errors = [relative_error(q.project(q.quantize_input(x)), y) for q in layers]
    gaps = [
        float((Learner(model).run(responses).logprobs - scored).abs().mean()) for model in (static, *others)
    ]
    # The whole model ran in BF16, and later layers magnify the codes that moved.
    assert errors[0] < 0.2 * min(errors[1:]) and gaps[0] < min(gaps[1:]), (errors, gaps)
    assert record["gap_mean_abs"] > 0


def test_we_load_what_compressed_tensors_wrote(tmp_path):
    compressed_tensors = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    theirs = transformers_model("qwen3")
    scheme = quantization.preset_name_to_scheme("NVFP4", ["Linear"])
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*1.mlp.down_proj"]
    )
    quantization.apply_quantization_config(theirs, config)
    wanted = {}
    for name, module in theirs.named_modules():
        if hasattr(module, "weight_global_scale"):
            weight, blocks = module.weight.data, module.weight.data.unflatten(1, (-1, 16))
            outer = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, outer)
            module.weight_scale.data, module.input_global_scale.data = scales, torch.tensor([100.0])
            wanted[f"{name}.weight"] = quantization.fake_quantize(
                weight, scales, zeros, scheme.weights, global_scale=outer
            )
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(
        theirs, quantization_format="nvfp4-pack-quantized"
    )
    compressor.compress_model(theirs)
    compressor.update_config(save_with_tokenizer(theirs, tmp_path))
    assert "model.layers.0.mlp.up_proj.weight_packed" in load_file(tmp_path / "model.safetensors")
    model = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False, static_scales=True)
    assert len(wanted) == 13 and model.layers[1].mlp.down_proj.recipe.name == "bf16"
    assert all(
        torch.equal(sampler_weights(model)[name], weight.bfloat16()) for name, weight in wanted.items()
    )
    assert float(model.layers[0].mlp.down_proj.store.input_amax) == pytest.approx(26.88)
    assert results(tmp_path, "eval", "--model", tmp_path, "--data", "arithmetic:0-3", "--max-new-tokens", 2)[
        "sets"
    ]


@pytest.mark.parametrize("form", DIALECTS)
def test_an_idle_expert_gets_a_reported_scale_and_a_missing_one_is_named(tmp_path, form):
    model = random_decoder("nvfp4", "qwen3-moe")

    def avoid_expert_three(_, inputs):
        pairs = torch.tensor([[0, 1], [2, 4], [5, 0]], dtype=torch.int32)[inputs[0] % 3]
        inputs[1].routes.forced = {1: pairs}

    model.register_forward_pre_hook(avoid_expert_three)
    calibration = calibrate(model, sample(model), model.projections())
    assert calibration.idle_experts == {"layers.1.mlp": [3]}
    write_layout(tmp_path, model, form, calibration.amax)
    tensors, key = (
        load_file(tmp_path / "model.safetensors"),
        f"model.layers.1.mlp.experts.3.up_proj.{DIALECTS[form].input_outer}",
    )
    assert all(0 < value < torch.inf for name, value in tensors.items() if name.endswith(DIALECTS[form][1:3]))
    del tensors[key]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=key):
        load_model(tmp_path, "nvfp4", CPU)


@pytest.mark.parametrize("form", DIALECTS)
def test_a_run_exports_its_samplers_weights_and_commands_take_the_result(make, tmp_path, form, device):
    trainer, out = make(recipe="bf16", sampler_recipe="nvfp4-hopper", device=str(device)), tmp_path / "out"
    trainer.train()
    flags = ("--format", form, "--out", out, "--device", device)
    assert results(tmp_path, "export", tmp_path / "run", *flags)["calibration_tokens"] > 0
    for trainable in (False, True):
        loaded = load_model(out, "bf16" if trainable else "nvfp4", device, trainable=trainable)
        torch.testing.assert_close(
            sampler_weights(loaded), sampler_weights(trainer.policy.sampler_model), rtol=0, atol=0
        )
    assert make("again", model=str(out), device=str(device)).train()[-1]["gap_max_abs"] == 0
    assert "quantization_config" not in json.loads((tmp_path / "again/model/config.json").read_text())
    sizes = ("--data", "arithmetic:0-9", "--max-new-tokens", 4, "--device", device)
    assert results(tmp_path, "eval", "--model", out, *sizes)["recipe"] == "nvfp4-as-stored"
    assert results(tmp_path, "mismatch", "--model", out, *sizes, "--prompts", 2)["rows"]


@pytest.mark.parametrize(
    ("flags", "words"), [(("--recipe", "fp8"), "W4A4 or W4A16"), (("--recipe", "nvfp4"), "--data")]
)
def test_what_cannot_be_exported_is_refused(tiny_model, tmp_path, capsys, flags, words):
    assert status("export", tiny_model, "--out", tmp_path / "out", *flags) == 2
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())
