"""vLLM's own model classes and loader read the exports. No attention or expert kernel runs."""

import pytest
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
from vllm.model_executor.kernels.linear.nvfp4.emulation import EmulationNvFp4LinearKernel
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_nvfp4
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
from tests.support.compare import relative_error
from tests.support.gguf_models import WIDTHS
from tests.support.models import CPU, save_with_tokenizer, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:Only .* positions")
DOWN_KEPT = {"base": "nvfp4", "name": "down-kept", "overrides": {"down_proj": "bf16"}}
ATTENTION_KEPT = {"base": "nvfp4", "name": "attention-kept", "bf16_attention": True}


@pytest.fixture(params=DIALECTS)
def form(request):
    return request.param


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
        ("qwen3-moe", "nvfp4-w4a8"),
        ("qwen3-moe", {"base": "nvfp4", "name": "last-kept", "bf16_last": 1}),
        ("granite-moe", {"base": "nvfp4", "name": "experts-kept", "overrides": {"experts": "bf16"}}),
    ],
)
def test_vllm_holds_the_samplers_weights(export, load, form, architecture, recipe):
    ours, out, record = export(architecture, recipe)
    assert_same_weights(load(out), ours, form)
    assert not any("vLLM" in warning for warning in record["warnings"])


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


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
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
