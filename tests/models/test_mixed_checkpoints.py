"""Checkpoints in NVFP4 and FP8, as the vendors' own libraries write them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp4rl.backends import get_backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import LoRA, load_model, save_model
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.recipes import get_recipe
from fp4rl.train import TrainConfig
from tests.support.commands import results
from tests.support.compare import relative_error
from tests.support.mixed import decoded_weights, write_mixed
from tests.support.models import CPU, random_decoder, save_with_tokenizer, transformers_model

ATTENTION = "model.layers.0.self_attn"


def write_with_compressed_tensors(folder, preset):
    """MLPs and the head in NVFP4, and attention in `preset`. Returns the weights as that library rounds them."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers_model("qwen3")
    four = quantization.preset_name_to_scheme("NVFP4", [r"re:.*mlp\..*_proj", "lm_head"])
    eight = quantization.preset_name_to_scheme(preset, [r"re:.*self_attn\..*_proj"])
    if preset == "FP8_BLOCK":
        eight.weights.block_structure = [64, 32]
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"four": four, "eight": eight})
    )
    rounded = {}
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, arguments = module.weight.data, module.quantization_scheme.weights
        rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
        amax = (
            weight.view(rows, len(weight) // rows, columns, -1)
            .abs()
            .amax((1, 3))
            .view(module.weight_scale.shape)
        )
        outer = None
        if arguments.num_bits == 4:
            # Engines need gate and up to share their outer scale, so all layers get one that covers them.
            outer = module.weight_global_scale.data = generate_gparam(torch.tensor(-0.7), torch.tensor(0.7))
            module.input_global_scale.data = torch.tensor([100.0])
        elif hasattr(module, "input_scale"):
            module.input_scale.data = torch.tensor([0.25])
        module.weight_scale.data, zeros = calculate_qparams(-amax, amax, arguments, outer)
        rounded[f"{name}.weight"] = quantization.fake_quantize(
            weight, module.weight_scale.data, zeros, arguments, global_scale=outer
        )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save_with_tokenizer(model, folder))
    return rounded


def edit_tensors(folder, changes):
    """None deletes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors"
    )


def assert_holds(model, rounded):
    held = decoded_weights(model)
    for name, weight in rounded.items():
        is_decoded = torch.equal(held[name], held[name].bfloat16().float())
        # Scales are multiplied in another order, which can also flip a decoded weight's rounding to BF16.
        torch.testing.assert_close(held[name], weight, rtol=2**-8 if is_decoded else 5e-7, atol=0)


@pytest.mark.parametrize(
    ("preset", "qkv", "output"),
    [
        ("FP8", "fp8-by-row", "fp8"),
        ("FP8_DYNAMIC", "fp8-by-row", "fp8-by-row"),
        ("FP8_BLOCK", "bf16", "bf16"),
    ],
)
def test_we_load_what_compressed_tensors_wrote(tmp_path, preset, qkv, output):
    rounded = write_with_compressed_tensors(tmp_path, preset)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"]
        == "mixed-precision"
    )
    edit_tensors(tmp_path, {f"{ATTENTION}.{kind}_scale": torch.ones(1) for kind in "qkv"})
    model = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False, static_scales=True)
    layer = model.layers[0]
    recipes = [q.recipe for q in (layer.self_attn.qkv_proj, layer.self_attn.o_proj, layer.mlp.down_proj)]
    assert [recipe.name for recipe in recipes] == [qkv, output, "nvfp4-mixed-as-stored"]
    assert len(rounded) == 15
    assert_holds(model, rounded)
    assert layer.self_attn.o_proj.store.input_amax == (0.25 * 448 if preset == "FP8" else None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_we_load_what_modelopt_wrote(tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    four = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    rules = [{"quantizer_name": "*", "enable": False}]
    for layers, precision in (
        ("*mlp*", four),
        ("*lm_head*", four),
        ("*self_attn*proj*", {"num_bits": (4, 3)}),
    ):
        rules += [
            {"quantizer_name": f"{layers}{kind}_quantizer", "cfg": precision} for kind in ("weight", "input")
        ]
    theirs = transformers_model("qwen3", architectures=["Qwen3ForCausalLM"]).bfloat16()
    original = {name: weight.float() for name, weight in theirs.state_dict().items()}
    quantization.quantize(
        theirs, {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(torch.arange(32)[None])
    )
    export_hf_checkpoint(theirs, export_dir=tmp_path)

    model = load_model(tmp_path, stored_recipe(tmp_path), CPU, trainable=False, static_scales=True)
    assert {layer.recipe.weight.format for layer in model.projections().values()} == {"nvfp4", "fp8"}
    tensors, held = load_file(tmp_path / "model.safetensors"), decoded_weights(model)
    assert tensors["lm_head.weight"].dtype == torch.uint8
    for name, weight in held.items():
        # Rounding to E2M1 moves normal weights by a tenth of their size, and rounding to E4M3 by a fortieth.
        assert relative_error(weight, original[name]) < (0.04 if "self_attn" in name else 0.12), name
    assert (
        model.layers[0].self_attn.o_proj.store.input_amax == 448 * tensors[f"{ATTENTION}.o_proj.input_scale"]
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_training_picks_the_checkpoints_recipe_and_has_no_gap(make, tmp_path, lora_rank, device):
    rounded = write_with_compressed_tensors(tmp_path / "base", "FP8")
    trainer = make(model=str(tmp_path / "base"), lora_rank=lora_rank, steps=1, device=str(device))
    model = trainer.policy.model
    assert model.layers[0].self_attn.qkv_proj.recipe.name == "fp8-by-row"
    assert trainer.train()[-1]["gap_max_abs"] == 0 and trainer.policy.optimizer.updates
    if lora_rank:
        assert_holds(model, {name: weight.to(device) for name, weight in rounded.items()})
    assert TrainConfig(model=str(tmp_path / "base"), static_scales=True).chosen().recipe == "nvfp4-mixed"


@pytest.mark.parametrize("form", DIALECTS)
def test_an_adapter_over_it_is_exported_with_the_bases_own_codes(tmp_path, form):
    rounded = write_with_compressed_tensors(tmp_path / "base", "FP8")
    model = load_model(tmp_path / "base", stored_recipe(tmp_path / "base"), CPU, lora=LoRA(2))
    save_model(model, Tokenizer.load(tmp_path / "base"), tmp_path / "adapter")
    few = ("--data", "arithmetic:0-9", "--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")
    record = results(
        tmp_path, "export", tmp_path / "adapter", "--format", form, "--out", tmp_path / "out", *few
    )
    assert any("SGLang" in warning for warning in record["warnings"]) == (form == "modelopt")
    base = tmp_path / "out/base"
    assert_holds(load_model(base, stored_recipe(base), CPU, trainable=False), rounded)


@pytest.mark.parametrize("layer", ["self_attn.qkv_proj", "self_attn.o_proj"])
def test_the_kernels_run_stored_fp8_as_the_reference_does(make_kernels, tmp_path, device, layer):
    """One has a scale for each row, and the other one for the matrix. Both have a static input scale."""
    write_with_compressed_tensors(tmp_path, "FP8")
    found = []
    # Exact mode would first check attention, which takes the interpreter a minute.
    for backend in (make_kernels("hopper", exact=False), get_backend("reference", device)):
        model = load_model(
            tmp_path, stored_recipe(tmp_path), device, backend, trainable=False, static_scales=True
        )
        projection = model.layers[0].get_submodule(layer)
        torch.manual_seed(0)
        x = torch.randn(16, projection.in_features).to(device, torch.bfloat16).requires_grad_()
        y = projection(x)
        found.append((y.detach(), *torch.autograd.grad(y, x, torch.ones_like(y))))
    for ours, wanted in zip(*found, strict=True):
        # Sums in another order can flip a result's rounding to BF16.
        assert relative_error(ours, wanted) < 0.002


@pytest.fixture
def written(tmp_path):
    write_mixed(tmp_path, random_decoder("nvfp4-mixed"), "modelopt")
    return tmp_path


@pytest.mark.parametrize(("leaf", "shape"), [("weight_scale", (1, 1, 2, 1)), ("weight_scale_inv", (1, 2))])
def test_modelopts_blocks_are_decoded_with_a_partial_last_one(written, leaf, shape):
    module = f"{ATTENTION}.o_proj"
    codes = load_file(written / "model.safetensors")[f"{module}.weight"].float()
    scales = torch.tensor([2.0, 0.5]).view(shape)
    edit_tensors(
        written,
        {f"{module}.weight_scale": None, f"{module}.input_scale": None} | {f"{module}.{leaf}": scales},
    )
    model = load_model(written, stored_recipe(written), CPU, lora=LoRA(2))
    assert torch.equal(
        decoded_weights(model)[f"{module}.weight"], torch.cat([codes[:, :128] * 2, codes[:, 128:] / 2], 1)
    )


@pytest.mark.parametrize(
    ("leaf", "value", "words"),
    [
        ("weight_scale", None, "lacks the tensor .*o_proj.weight_scale"),
        ("weight_scale", torch.ones(5), r"has shape \(5,\).*one for each row"),
        ("weight_scale", torch.tensor(torch.nan), "must hold finite floats"),
        ("input_scale", torch.tensor(0.0), "input_scale.*positive"),
        ("weight", torch.ones(96, 192, dtype=torch.int8), "must be E4M3"),
        ("weight", torch.full((96, 192), torch.nan).to(torch.float8_e4m3fn), "holds NaN"),
    ],
)
def test_a_damaged_fp8_layer_is_named(written, leaf, value, words):
    edit_tensors(written, {f"{ATTENTION}.o_proj.{leaf}": value})
    with pytest.raises(UsageError, match=words):
        load_model(written, "nvfp4-mixed", CPU, trainable=False, static_scales=True)


@pytest.mark.parametrize("changes", [{"type": "int"}, {"group_size": 32}])
def test_eight_bits_that_are_not_plain_fp8_are_refused(tmp_path, changes):
    write_mixed(tmp_path, random_decoder("nvfp4-mixed"), "compressed-tensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="each be NVFP4 or FP8"):
        stored_recipe(tmp_path)


def test_without_its_weights_a_checkpoint_is_taken_for_the_mixed_recipe(written):
    recipe = stored_recipe(written)
    (written / "model.safetensors").unlink()
    assert stored_recipe(written) == recipe == get_recipe("nvfp4-mixed").replace(name="nvfp4-mixed-as-stored")
