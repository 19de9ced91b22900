"""PEFT reads what we write and we read what it writes, with the same log-probs and gradients."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import LoRA, load_model, locate, save_model
from tests.models.test_against_transformers import their_logprobs, with_their_routes
from tests.support.adapters import with_random_b
from tests.support.compare import assert_same, relative_error
from tests.support.models import CPU, save_with_tokenizer, transformers_model
from tests.support.responses import random_responses

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(were set but|is enabled|Unsupported layer|positions are used)"
)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# PEFT computes in FP32 and we in BF16. Leaving out an adapter misses by several times as much.
LOGPROBS, GRADIENTS = 0.02, 0.04


def compare(ours, theirs):
    """Leaves both with gradients. A mixture of experts is compared on the oracle's routes."""
    (response,) = random_responses([tuple(range(20))], [40])
    if ours.config.experts:
        with torch.no_grad():
            response = with_their_routes(theirs, response)
    learner = Learner(ours, replay_routes=ours.config.experts is not None)
    scored = learner.run([response], lambda _, logprobs: logprobs.sum()).logprobs[0]
    expected = their_logprobs(theirs, response)
    expected.sum().backward()
    with theirs.disable_adapter():
        assert (their_logprobs(theirs, response) - expected).abs().mean() > 3 * LOGPROBS
    assert (scored - expected).abs().mean() < LOGPROBS


def peft_adapter(folder, architecture, **options):
    base = save_with_tokenizer(model := transformers_model(architecture), folder / "base")
    theirs = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options))
    for name, parameter in theirs.named_parameters():
        if "lora_B" in name or not parameter.any():
            parameter.detach().normal_(std=0.1)
    theirs.save_pretrained(folder / "adapter")
    return theirs.eval(), locate(base, folder / "adapter")


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("phi4-mini", {"target_modules": "all-linear"}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("granite-moe", {"target_modules": ATTENTION, "target_parameters": STACKS}),
        ("granite-moe", {"target_modules": [], "target_parameters": STACKS[:1], "lora_alpha": 24}),
    ],
)
def test_gradients_of_a_peft_adapter(tmp_path, architecture, options):
    theirs, source = peft_adapter(tmp_path, architecture, **options)
    compare(ours := load_model(source, "bf16", CPU), theirs)
    # Both sides' gradients go through the same files, which gives them one layout.
    for parameter in (
        *ours.adapter_parameters().values(),
        *(p for p in theirs.parameters() if p.requires_grad),
    ):
        parameter.data = parameter.grad
    save_model(ours, Tokenizer.load(source.base), tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    found, expected = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")
    )
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in expected) < GRADIENTS


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen3-moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3-moe", {"target_modules": [], "target_parameters": STACKS[1:]}),
        ("qwen2", {"target_modules": ATTENTION, "init_lora_weights": "mica"}),
        ("qwen2", {"target_modules": ATTENTION, "use_rslora": True, "lora_dropout": 0.1}),
        (
            "qwen2",
            {"target_modules": ATTENTION, "rank_pattern": {"k_proj": 6}, "alpha_pattern": {"o_proj": 3}},
        ),
    ],
)
def test_other_layouts_and_scales_are_honoured(tmp_path, architecture, options):
    theirs, source = peft_adapter(tmp_path, architecture, **options)
    compare(load_model(source, "bf16", CPU), theirs)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("llama3-tied", LoRA(3)),
        ("qwen3", LoRA(4, 10.0, ("layers.1.mlp", "k_proj"))),
        ("qwen3-moe", LoRA(4)),
        ("qwen3-moe", LoRA(4, targets=("layers.0",), experts="separate")),
        ("qwen3-moe-mixed", LoRA(4)),
        ("granite-moe", LoRA(4)),
        ("phi3", LoRA(4, targets=("qkv_proj", "mlp"))),
    ],
)
def test_peft_loads_our_adapter_and_so_do_we(tmp_path, architecture, lora):
    base = save_with_tokenizer(model := transformers_model(architecture), tmp_path / "base")
    ours = with_random_b(load_model(base, "bf16", CPU, lora=lora))
    save_model(ours, Tokenizer.load(base), tmp_path / "adapter")
    compare(ours, peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True).eval())
    again = load_model(tmp_path / "adapter", "bf16", CPU)
    assert (
        again.lora.scale == lora.scale
        and again.adapter_parameters().keys() == ours.adapter_parameters().keys()
    )
    for name, parameter in again.adapter_parameters().items():
        assert_same(parameter, ours.get_parameter(name))
    if architecture == "qwen3-moe":
        names = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
        assert "base_model.model.model.layers.0.mlp.experts.5.up_proj.lora_A.weight" in names


def test_a_shared_factors_gradient_is_the_sum_over_its_experts(tiny_moe, tmp_path):
    shared = with_random_b(load_model(tiny_moe, "bf16", CPU, lora=LoRA(4)))
    separate = load_model(tiny_moe, "bf16", CPU, lora=LoRA(4, experts="separate"))
    separate.load_state_dict(
        {n: p.expand_as(separate.get_parameter(n)) for n, p in shared.adapter_parameters().items()}, False
    )
    responses = [
        with_their_routes(transformers_model("qwen3-moe"), r) for r in random_responses([(1, 2)], [40])
    ]
    for model in (shared, separate):
        Learner(model, replay_routes=True).run(responses, lambda _, logprobs: logprobs.sum())
    for name, parameter in shared.adapter_parameters().items():
        assert (
            relative_error(parameter.grad, separate.get_parameter(name).grad.sum_to_size(parameter.shape))
            < GRADIENTS
        )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return peft_adapter(tmp_path_factory.mktemp("plain"), "llama", target_modules=ATTENTION)[1]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("use_dora", True), ("bias", "all"), ("modules_to_save", ["lm_head"]), ("lora_bias", True)),
        *(("init_lora_weights", "pissa"), ("peft_type", "IA3"), ("from_the_future", 1), ("lora_alpha", "8")),
        *(("rank_pattern", {"(": 2}), ("task_type", "SEQ_CLS")),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(plain, tmp_path, option, value):
    stated = json.loads((plain.adapter / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(stated | {option: value}))
    (tmp_path / "adapter_model.safetensors").symlink_to(plain.adapter / "adapter_model.safetensors")
    with pytest.raises(UsageError, match=f"^{option} in"):
        load_model(locate(plain.base, tmp_path), "bf16", CPU)


def test_tensors_that_do_not_fit_are_named(plain, tiny_moe, tmp_path):
    with pytest.raises(UsageError, match=r"q_proj.*another model's adapter"):
        load_model(locate(tiny_moe, plain.adapter), "bf16", CPU)
    (tmp_path / "adapter_config.json").symlink_to(plain.adapter / "adapter_config.json")
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(UsageError, match="Pickled"):
        load_model(locate(plain.base, tmp_path), "bf16", CPU)
    stray = {"base_model.model.lm_head.lora_A.weight": torch.zeros(4, 96)}
    save_file(
        load_file(plain.adapter / "adapter_model.safetensors") | stray, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(UsageError, match="lm_head"):
        load_model(locate(plain.base, tmp_path), "bf16", CPU)
