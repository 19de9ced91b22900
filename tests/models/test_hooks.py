"""Ordinary hooks see every projection, and may change it."""

import pytest
import torch

from fp4rl import convert
from fp4rl.learner import Learner
from fp4rl.nn import QuantizedLayer
from tests.support.compare import assert_same, relative_error
from tests.support.models import random_decoder, transformers_model
from tests.support.responses import PROMPTS, flat_gradient, random_responses, sample, transcripts

RESPONSES = random_responses(PROMPTS, [9, 4, 6])


def learn(model, recompute="none"):
    scores = Learner(model, recompute=recompute).run(RESPONSES, lambda _, logprobs: logprobs.sum())
    return scores.logprobs, flat_gradient(model)


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4-hopper-fast"])
def test_hooks_see_each_layers_real_input_and_change_nothing(architecture, recipe, device):
    model, seen = random_decoder(recipe, architecture, device), set()
    samples, (logprobs, gradient) = transcripts(sample(model)), learn(model)

    def check(layer, arguments, options, output):
        seen.add(layer)
        if arguments[0].is_floating_point():
            x = layer.quantize_input(arguments[0].detach())
            assert_same(layer.project(x, output.dtype, *arguments[1:]), output)

    layers = {layer for _, layer in model.quantized_layers()}
    for layer in layers:
        layer.register_forward_hook(check, with_kwargs=True)
    assert transcripts(sample(model, graphs=False)) == samples and seen == layers
    seen.clear()
    hooked = learn(model)
    assert_same(hooked[0], logprobs)
    # A GPU adds the embedding's gradient in no fixed order.
    assert relative_error(hooked[1], gradient) <= 1e-6 * (device.type == "cuda") and seen == layers


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_adapter_in_a_hook_gets_the_same_gradients_under_recomputation(device, dropout):
    model, results = random_decoder(device=device), {}
    plain = learn(model)
    for layer in (*(block.mlp.gate_up_proj for block in model.layers), model.head):
        layer.adapter = torch.nn.Parameter(0.1 * torch.randn(layer.weight.shape[::-1], device=device))
        layer.register_forward_hook(
            lambda layer, arguments, output: (
                output + torch.dropout(arguments[0], dropout, True) @ layer.adapter.bfloat16()
            ).tanh()
        )
    for recompute in ("none", "mlp", "layers"):
        torch.manual_seed(1)
        results[recompute] = learn(model, recompute)
        assert_same(results[recompute][0], results["none"][0])
        assert relative_error(results[recompute][1], results["none"][1]) <= 1e-6 * (device.type == "cuda")
    assert not torch.equal(results["none"][0], plain[0])


def test_a_subclass_that_changes_the_product_is_recomputed_as_it_ran():
    model = random_decoder()
    layer = model.layers[0].mlp.gate_up_proj

    class Doubling(type(layer)):
        def forward(self, input, **options):
            return 2 * super().forward(input, **options)

    layer.__class__ = Doubling
    assert_same(learn(model, "mlp")[1], learn(model)[1])


def test_a_pre_hook_changes_what_is_quantized():
    model, negated = random_decoder(), random_decoder()
    model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, arguments: -arguments[0])
    negated.layers[0].mlp.down_proj.weight.data.neg_()
    negated.sync()
    assert transcripts(sample(model)) == transcripts(sample(negated)) != transcripts(sample(random_decoder()))


def test_hooks_see_a_converted_models_experts():
    model, seen = convert(transformers_model("qwen3-moe"), quiet=True), set()
    layers = {layer for layer in model.modules() if isinstance(layer, QuantizedLayer)}
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: seen.add(layer))
    model(torch.arange(8)[None])
    assert seen == layers and len(layers) == 2 * 6
