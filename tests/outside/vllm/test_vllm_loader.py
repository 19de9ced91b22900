"""vLLM's own model classes and loader read the exports. No attention or expert kernel runs."""

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
from vllm.model_executor.kernels.linear.scaled_mm import FP8ScaledMMLinearLayerConfig
from vllm.model_executor.kernels.linear.scaled_mm.pytorch import (
    ChannelWiseTorchFP8ScaledMMLinearKernel,
    PerTensorTorchFP8ScaledMMLinearKernel,
)
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_w8a8_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4,
    compressed_tensors_w8a8_fp8,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from fp4rl.export import ExportConfig, export_model
from fp4rl.models import load_model
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.files.static_scales import set_static_amax
from tests.support.compare import relative_error
from tests.support.gguf_models import WIDTHS
from tests.support.mixed import FP8_BY_ROW, write_mixed
from tests.support.models import CPU, save_with_tokenizer, transformers_model
from tests.support.wrapped import save_wrapped

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
DOWN_KEPT = {"base": "nvfp4", "name": "down-kept", "overrides": {"down_proj": "bf16"}}
ATTENTION_KEPT = {"base": "nvfp4", "name": "attention-kept", "bf16_attention": True}
SPARED = {
    "base": "nvfp4-hopper-w4a8",
    "name": "spared",
    "overrides": {
        "layers.0.mlp": "fp8",
        "layers.1.self_attn.[qkv]_proj": "fp8",
        "layers.0.self_attn.o_proj": "bf16",
    },
}


@pytest.fixture(params=DIALECTS)
def form(request):
    return request.param


def fp8_kernel_in_pytorch(module_name=None, **settings):
    config = FP8ScaledMMLinearLayerConfig(**settings)
    kernels = (PerTensorTorchFP8ScaledMMLinearKernel, ChannelWiseTorchFP8ScaledMMLinearKernel)
    kernel = next(kernel for kernel in kernels if kernel.can_implement(config)[0])
    return kernel(config, ["weight", "weight_scale", "input_scale", "input_scale_ub"])


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Loads a folder as vLLM does, up to where it would lay the weights out for a GPU's kernel."""
    monkeypatch.setattr(type(current_platform), "check_and_update_config", lambda *_: None)
    # A new process would lack the packages that conftest.py makes up.
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    for module in (modelopt, compressed_tensors_w4a4_nvfp4):
        emulation = lambda *_, **__: EmulationNvFp4LinearKernel(NvFp4LinearLayerConfig())  # noqa: E731
        monkeypatch.setattr(module, "init_nvfp4_linear_kernel", emulation)
    for module in (modelopt, compressed_tensors_moe_w4a4_nvfp4):
        monkeypatch.setattr(
            module, "select_nvfp4_moe_backend", lambda *_, **__: (NvFp4MoeBackend.EMULATION, None)
        )
    for module in (modelopt, compressed_tensors_w8a8_fp8):
        monkeypatch.setattr(module, "init_fp8_linear_kernel", fp8_kernel_in_pytorch)
    for module in (modelopt, compressed_tensors_moe_w8a8_fp8):
        monkeypatch.setattr(module, "select_fp8_moe_backend", lambda *_, **__: (Fp8MoeBackend.TRITON, None))
    # compressed-tensors chooses between W8A8 and W8A16 by the card.
    monkeypatch.setattr(CompressedTensorsConfig, "_check_scheme_supported", lambda *_, **__: True)

    def load(folder):
        arguments = EngineArgs(
            str(folder), enforce_eager=True, max_model_len=64, distributed_executor_backend="uni"
        )
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            distributed.init_distributed_environment(1, 0, (tmp_path / "store").as_uri(), 0, "gloo")
            distributed.initialize_model_parallel()
            model = initialize_model(config)
            get_model_loader(config.load_config).load_weights(model, config.model_config)
        return model

    yield load
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def export(tmp_path, form):
    def export(architecture, recipe):
        """The model as the sampler holds it, the export's folder, and its record."""
        source = save_with_tokenizer(transformers_model(architecture, **WIDTHS), tmp_path / "source")
        sizes = {"prompts": 4, "max_new_tokens": 4, "data": "arithmetic", "device": "cpu", "prepare": "none"}
        config = ExportConfig(
            model=str(source), out=str(tmp_path / "out"), format=form, recipe=recipe, **sizes
        )
        return load_model(source, config.recipe, CPU), tmp_path / "out", export_model(config)

    return export


def weight_in_vllm(model, name, dialect):
    parent, _, leaf = f"model.{name}".rpartition(".")
    held = {
        key.replace("routed_experts.", "").replace("block_sparse_moe", "mlp"): value
        for key, value in model.named_parameters()
    }
    stacked = {"gate_up_proj": "w13_", "down_proj": "w2_"}.get(leaf)
    start = f"{parent}.experts.{stacked}" if f"{parent}.gate.weight" in held else f"{parent}.{leaf}."
    if f"{start}weight_scale" not in held:
        return held[f"{start}weight"].float()
    if start + dialect.weight_outer not in held:
        codes = held[f"{start}weight"]
        scales = held[f"{start}weight_scale"].view(*codes.shape[:-2], -1, 1)
        return codes.float() * (
            scales if scales.shape[-2] == codes.shape[-2] else scales.amax(-2, keepdim=True)
        )
    codes, outer = held[start + dialect.codes], held[start + dialect.weight_outer]
    # vLLM keeps the largest of a fused projection's scales.
    outer = outer.view(*codes.shape[:-2], -1).amax(-1)
    outer = 1 / outer if dialect.is_reciprocal else outer
    return dequantize_to_dtype(codes, held[f"{start}weight_scale"], outer, torch.float32, swizzle=False)


def assert_same_weights(theirs, ours, form):
    for name, layer in ours.projections().items():
        held = layer.quantized_weight()
        wanted = held.values.float() * (1 if held.scale is None else held.scale[..., None])
        # They multiply the same three numbers in another order.
        torch.testing.assert_close(weight_in_vllm(theirs, name, DIALECTS[form]), wanted, rtol=5e-7, atol=0)


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        *(("qwen3", recipe) for recipe in ("nvfp4", "nvfp4-w4a16", "nvfp4-hopper", "nvfp4-hopper-w4a8")),
        *((name, "nvfp4") for name in ("llama", "qwen2", "mistral", "granite", "phi3", "qwen3-moe")),
        ("granite-moe", "nvfp4"),
        ("gemma3", "nvfp4"),
        ("olmo3", "nvfp4"),
        # vLLM has no class for it, and builds transformers' with its own layers.
        *(("smollm3", recipe) for recipe in ("nvfp4-hopper-w4a8", "nvfp4-mixed", SPARED)),
        ("qwen3-moe", "nvfp4-w4a8"),
        ("qwen3-moe", {"base": "nvfp4", "name": "last-kept", "bf16_last": 1}),
        ("granite-moe", {"base": "nvfp4", "name": "experts-kept", "overrides": {"experts": "bf16"}}),
        *((name, "nvfp4-mixed") for name in ("qwen3", "qwen2", "phi3", "qwen3-moe")),
        *((name, SPARED) for name in ("qwen3", "qwen3-moe", "granite-moe")),
        ("qwen3", {"base": "nvfp4-mixed", "name": "by-row", "overrides": {"non_mlp": FP8_BY_ROW}}),
        ("qwen3", {"base": "nvfp4", "name": "down-in-w4a16", "overrides": {"down_proj": "nvfp4-w4a16"}}),
    ],
)
def test_vllm_holds_the_samplers_weights(export, load, form, architecture, recipe):
    ours, out, record = export(architecture, recipe)
    assert_same_weights(load(out), ours, form)
    assert not any("vLLM" in warning for warning in record["warnings"])


@pytest.mark.parametrize("recipe", ["nvfp4-hopper-w4a8", "nvfp4-mixed"])
@pytest.mark.parametrize("architecture", ["qwen3.5", "qwen3.5-moe"])
@pytest.mark.usefixtures("_without_torchvision")
def test_vllm_loads_qwen3_5_as_the_architecture_that_it_was_published_in(
    load, tmp_path, form, architecture, recipe
):
    source, out = tmp_path / "source", tmp_path / "out"
    save_wrapped(architecture, source, **WIDTHS)
    sizes = {"prompts": 4, "max_new_tokens": 4, "data": "arithmetic", "device": "cpu", "prepare": "none"}
    export_model(ExportConfig(model=str(source), out=str(out), format=form, recipe=recipe, **sizes))
    whole, ours = load(out), load_model(source, recipe, CPU)
    assert type(whole).__name__.endswith("ForConditionalGeneration")
    assert_same_weights(whole.language_model, ours, form)
    theirs = whole.language_model.model.layers[0].linear_attn
    for name in ("A_log", "dt_bias", "conv1d.weight", "in_proj_ba.weight", "norm.weight"):
        wanted = ours.layers[0].linear_attn.get_parameter(name)
        assert torch.equal(theirs.get_parameter(name).float().flatten(), wanted.flatten())
    name = "blocks.0.mlp.linear_fc1.weight"
    assert torch.equal(whole.visual.get_parameter(name).float(), ours.carried.tensors[f"model.visual.{name}"])


@pytest.mark.parametrize("form", ["auto"])
@pytest.mark.parametrize("architecture", ["qwen3-moe", "granite-moe"])
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-w4a8"])
def test_vllm_holds_the_default_export_of_experts(export, load, architecture, recipe):
    ours, out, record = export(architecture, recipe)
    assert (record["format"], record["warnings"]) == ("modelopt", [])
    assert_same_weights(load(out), ours, "modelopt")


@pytest.mark.parametrize("form", ["auto"])
@pytest.mark.parametrize(
    ("architecture", "recipe"), [("granite-moe", ATTENTION_KEPT), ("qwen3-moe", DOWN_KEPT)]
)
def test_what_vllm_refuses_in_four_bits_is_decoded_by_default(export, load, architecture, recipe):
    ours, out, record = export(architecture, recipe)
    assert (record["format"], record["warnings"]) == ("bf16", [])
    theirs = load(out)
    for name, layer in ours.projections().items():
        wanted = ours.backend.dequantize(layer.quantized_weight()).float()
        assert torch.equal(weight_in_vllm(theirs, name, None), wanted)


def test_vllms_emulated_w4a4_product_is_ours_with_static_scales(export, load):
    _, out, _ = export("qwen3", "nvfp4")
    theirs, x = load(out).model.layers[0].mlp.gate_up_proj, torch.randn(64, 128).bfloat16()
    theirs.quant_method.process_weights_after_loading(theirs)
    models = [
        load_model(out, stored_recipe(out), CPU, trainable=False, static_scales=on) for on in (True, False)
    ]
    with torch.no_grad():
        static, by_token = (relative_error(m.layers[0].mlp.gate_up_proj(x), theirs(x)[0]) for m in models)
    # They round both decoded operands to BF16.
    assert static < 0.01 < 0.05 < by_token


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_vllm_holds_the_static_scales_of_fp8_layers(load, tmp_path, form, architecture):
    out = save_with_tokenizer(transformers_model(architecture, **WIDTHS), tmp_path / "out")
    ours = load_model(out, {"base": "nvfp4-mixed", "overrides": {"layers.0.mlp": "fp8"}}, CPU)
    set_static_amax(ours, dict.fromkeys(ours.projections(), torch.tensor([21.0])))
    write_mixed(out, ours, form)
    theirs = load(out)
    assert_same_weights(theirs, ours, form)
    scales = [
        held for name, held in theirs.model.layers[0].named_parameters() if name.endswith("input_scale")
    ]
    assert len(scales) == 4 and all((scale == 21 / 448).all() for scale in scales)


def test_vllms_fp8_product_is_ours_as_the_dialect_scales_it(export, load, form):
    _, out, _ = export("qwen3", "nvfp4-mixed")
    theirs, x = load(out).model.layers[0].self_attn.qkv_proj, torch.randn(64, 128).bfloat16()
    theirs.quant_method.process_weights_after_loading(theirs)
    ours = (
        load_model(out, stored_recipe(out), CPU, trainable=False, static_scales=True)
        .layers[0]
        .self_attn.qkv_proj
    )
    assert (ours.store.input_amax is not None) == (form == "modelopt")
    with torch.no_grad():
        wanted = theirs(x)[0]
        unrounded = x.float() @ ours.store.backend_on(CPU).dequantize(ours.quantized_weight()).float().T
        # Their scales are applied in another order, which flips some roundings.
        assert relative_error(ours(x), wanted) < 0.005 < 0.02 < relative_error(unrounded, wanted)


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("granite-moe", "nvfp4-mixed"),
        ("granite-moe", ATTENTION_KEPT),
        ("qwen3-moe", DOWN_KEPT),
    ],
)
def test_export_warns_of_what_vllm_refuses(export, load, architecture, recipe):
    _, out, record = export(architecture, recipe)
    assert any("vLLM 0.35 refuses" in warning for warning in record["warnings"])
    with pytest.raises(
        (ValueError, AttributeError), match=r"no (module or )?parameter|same quantization scheme"
    ):
        load(out)
