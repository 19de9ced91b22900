import copy
import re
from pathlib import Path

import pytest
import torch

from fp4rl import GroupedLinear, Linear, NormLinear, convert
from fp4rl.backends.reference import ReferenceBackend
from fp4rl.errors import UsageError
from fp4rl.nn import coverage
from tests.support.compare import assert_same, relative_error
from tests.support.models import transformers_model

IDS = torch.arange(24).view(2, 12)


def loss_and_gradients(model, call=None):
    model.zero_grad()
    ids = IDS.to(next(model.parameters()).device)
    loss = (model if call is None else call)(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3-moe", "granite-moe"])
def test_it_keeps_the_models_keys_and_function(device, architecture, capsys):
    original = transformers_model(architecture).to(device)
    expected = loss_and_gradients(original)
    converted = convert(copy.deepcopy(original), "bf16")
    assert list(converted.state_dict()) == list(original.state_dict())
    assert relative_error(loss_and_gradients(converted)[1], expected[1]) < 0.05
    quantized = copy.deepcopy(convert(converted, "nvfp4"))
    assert 0.1 < relative_error(loss_and_gradients(quantized)[1], expected[1]) < 1.3
    assert re.search(r"nvfp4: \d+\.\d% of [\d,]+ weights quantized", capsys.readouterr().out)
    assert all(
        re.search(r"embed|lm_head|router|mlp\.gate\.weight", name) for name in coverage(quantized).unquantized
    )


def test_fused_experts_are_quantized_and_the_router_is_not():
    report = coverage(model := convert(transformers_model("qwen3-moe"), "nvfp4"))
    assert report.quantized_parameters == sum(
        p.numel() for name, p in model.named_parameters() if "_proj" in name
    )
    assert "model.layers.0.mlp.gate.weight" in report.unquantized
    experts = model.model.layers[0].mlp.experts
    gate_up, down = GroupedLinear(6, 96, 64), GroupedLinear(6, 32, 96)
    gate_up.weight.data, down.weight.data = experts.gate_up_proj.data, experts.down_proj.data
    x, counts = torch.randn(5, 96), [0, 0, 5, 0, 0, 0]
    gate, up = gate_up(x, counts).chunk(2, dim=1)
    assert (
        relative_error(
            experts(x, torch.full((5, 1), 2), torch.ones(5, 1)),
            down(torch.nn.functional.silu(gate) * up, counts),
        )
        < 1e-5
    )


def test_siblings_share_one_outer_scale_and_one_quantized_input(monkeypatch):
    layer = convert(transformers_model("qwen3"), "nvfp4").model.layers[0]
    layer.mlp.up_proj.weight.data *= 10
    layer.self_attn.v_proj.weight.data *= 10
    for parent, names in ((layer.self_attn, "qkv"), (layer.mlp, ("gate", "up"))):
        maxima = {float(getattr(parent, f"{name}_proj").quantized_weight().amax) for name in names}
        assert maxima == {float(getattr(parent, f"{names[-1]}_proj").weight.detach().abs().max())}
    inputs, quantize = [], ReferenceBackend.quantize
    monkeypatch.setattr(
        ReferenceBackend,
        "quantize",
        staticmethod(lambda x, *a, **k: inputs.append(len(x)) or quantize(x, *a, **k)),
    )
    x = torch.randn(7, 96)
    first = layer.mlp(x)
    assert inputs.count(7) == 2
    layer.mlp.gate_proj(x)
    assert not torch.equal(layer.mlp.up_proj(x.neg_()), layer.mlp.up_proj(-x))
    assert_same(layer.mlp(-x), first)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_it_works_under_checkpointing_and_autocast(device, architecture):
    model = convert(transformers_model(architecture).to(device).train(), "nvfp4-hopper-fast")
    with torch.autocast(device.type, torch.bfloat16):
        expected = loss_and_gradients(model)
        model.gradient_checkpointing_enable()
        checkpointed = loss_and_gradients(model)
    assert_same(checkpointed[0], expected[0])
    assert relative_error(checkpointed[1], expected[1]) < 1e-3


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_to_one_graph_with_the_same_numbers(device, compiler):
    model = convert(
        torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16)).to(device)
    )
    compiled, x = torch.compile(model, fullgraph=True, backend=compiler), torch.randn(3, 5, 32, device=device)
    for _ in range(2):
        results = [
            (out := call(x), *torch.autograd.grad(out.square().sum(), list(model.parameters())))
            for call in (compiled, model)
        ]
        for ours, expected in zip(*results, strict=True):
            assert relative_error(ours, expected) < 1e-6
        model[0].weight.data.normal_()


def test_experts_and_fused_layers_work_in_a_compiled_model():
    model = convert(transformers_model("qwen3-moe", num_hidden_layers=1), "nvfp4")
    for ours, expected in zip(
        loss_and_gradients(model, torch.compile(model, backend="aot_eager")),
        loss_and_gradients(model),
        strict=True,
    ):
        assert relative_error(ours, expected) < 1e-5
    layer, x = NormLinear(32, 16), torch.randn(4, 32)
    assert_same(torch.compile(layer, backend="aot_eager")(x), layer(x))


def test_other_kinds_of_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    gpt2 = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)).eval()
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    for model, call in (
        (gpt2, lambda: gpt2(IDS).logits),
        (encoder, lambda: encoder(torch.ones(1, 3, 32).cumsum(2).sin())),
    ):
        with torch.no_grad():
            before = call()
            convert(model, "nvfp4")
            assert 1e-3 < relative_error(call(), before) < 0.3
    assert isinstance(convert(torch.nn.Linear(16, 3)), Linear)


def test_overrides_and_kept_layers():
    recipe = {
        "base": "nvfp4",
        "bf16_last": 1,
        "bf16_attention": True,
        "overrides": {"layers.1.mlp.down_proj": "fp8"},
    }
    model = convert(transformers_model("qwen3"), recipe, exclude=["layers.0.mlp.up_proj"])
    quantized = {name: recipe[:5] for name, recipe in coverage(model).recipes.items() if recipe != "bf16"}
    assert quantized == {
        "model.layers.0.mlp.gate_proj": "nvfp4",
        "model.layers.0.mlp.down_proj": "nvfp4",
        "model.layers.1.mlp.down_proj": "fp8",
    }


class StrangeExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices = torch.nn.Parameter(torch.zeros(2, 16, 16))


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (torch.nn.Linear(24, 16), {}, "1 has in_features = 24"),
        (torch.nn.ReLU(), {"exclude": ["nothing"]}, "'nothing', but it matches no layer"),
        (
            torch.nn.ReLU(),
            {"recipe": {"base": "nvfp4", "overrides": {"mlp": "bf16"}}},
            "'mlp', but it matches no layer",
        ),
        (torch.nn.ReLU(), {"exclude": "0"}, "no linear layer"),
        (torch.nn.ReLU(), {"backend": "hopper"}, "H100"),
        (StrangeExperts(), {}, r"1 holds experts.*exclude=\['1'\]"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(last, options, message):
    model = torch.nn.Sequential(torch.nn.Linear(16, 24), last)
    with pytest.raises(UsageError, match=message):
        convert(model, **options)
    assert type(model[0]) is torch.nn.Linear


@pytest.mark.hub
def test_the_manuals_example_trains(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "library.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    losses = [
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("loss")
    ]
    assert losses[-1] < 0.8 * losses[0]


def test_deltanets_gates_are_left_alone_and_its_inputs_share_a_scale_as_in_our_decoder():
    mixer = convert(transformers_model("qwen3.5"), quiet=True).model.layers[0].linear_attn
    assert type(mixer.in_proj_a) is type(mixer.in_proj_b) is torch.nn.Linear
    assert list(mixer.in_proj_qkv.store.siblings.layers) == [mixer.in_proj_qkv, mixer.in_proj_z]
