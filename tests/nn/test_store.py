"""Synced weights follow their masters, and do without them."""

import copy

import pytest
import torch

from fp4rl import GroupedLinear, Linear, convert
from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import save_model
from fp4rl.nn import sync_weights
from fp4rl.policy import Models, Policy
from fp4rl.policy.masters import MasterWeights
from fp4rl.recipes import get_recipe, recipe_names
from fp4rl.sampler import Sampler, Sampling, group_requests
from tests.support.compare import assert_same
from tests.support.models import CPU, random_decoder, transformers_model
from tests.support.responses import PROMPTS, random_responses, sample, transcripts

IDS = torch.arange(24).view(2, 12)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
@torch.no_grad()
def test_a_synced_model_follows_load_state_dict(architecture, assign):
    model, other = (convert(transformers_model(architecture), quiet=True) for _ in range(2))
    sync_weights(model)
    assert not torch.equal(model(IDS).logits, other(IDS).logits)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_same(model(IDS).logits, other(IDS).logits)


@torch.no_grad()
def test_loading_one_sibling_gives_the_others_its_new_scale():
    attention = convert(transformers_model("qwen3"), quiet=True).model.layers[0].self_attn
    sync_weights(attention)
    attention.q_proj.load_state_dict({"weight": torch.full_like(attention.q_proj.weight, 9)})
    assert float(attention.v_proj.quantized_weight().amax) == 9


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4", "nvfp4-hopper"])
@torch.no_grad()
def test_a_synced_layer_follows_to(recipe, device):
    layer, x = Linear(256, 64, recipe=recipe), torch.randn(4, 256)
    plain = copy.deepcopy(layer)
    layer.sync()
    for change in ((device,), (torch.float16,), (torch.bfloat16,), (CPU, torch.float32)):
        revision = layer.store.revision
        layer.to(*change)
        plain.to(*change)
        assert layer.store.device == layer.weight.device
        assert_same(layer(x.to(layer.weight)), plain(x.to(layer.weight)))
        was_refreshed = layer.store.revision is not revision
        assert was_refreshed == (change != (CPU,))
    layer.weight.neg_()
    assert_same(layer.to(CPU)(x), plain(x))


def test_a_refresh_during_inference_leaves_a_layer_that_trains():
    layer, x = Linear(32, 16, recipe="bf16"), torch.randn(4, 32, requires_grad=True)
    layer.sync()
    layer.load_state_dict(Linear(32, 16).state_dict())
    with torch.inference_mode():
        layer(torch.randn(4, 32))
    layer(x).sum().backward()
    layer.sync()
    assert x.grad.any()


@pytest.mark.parametrize("how", ["copy", "assign", "twin", "without masters"])
def test_a_sampler_and_its_graphs_follow_load_state_dict(device, how):
    model, other = (random_decoder("nvfp4-hopper", device=device, seed=seed) for seed in (0, 1))
    for layer in other.layers:
        layer.input_layernorm.weight.data.uniform_(0.5, 1.5)
    if how == "without masters":
        model.randomize(0, trainable=False)
    sampler = Sampler(model.twin("nvfp4-hopper") if how == "twin" else model)
    work = (group_requests(PROMPTS, 1, 0, 0), Sampling(6))
    before = transcripts(sampler.generate(*work))
    model.load_state_dict(other.state_dict(), assign=how == "assign")
    assert before != transcripts(sampler.generate(*work)) == transcripts(Sampler(other).generate(*work))


def test_a_decoder_follows_to_another_type():
    model, rounded = random_decoder(), random_decoder()
    for name, master in list(rounded.named_parameters()):
        rounded.set_parameter(name, master.detach().bfloat16().float())
    assert transcripts(sample(model)) != transcripts(sample(rounded))
    assert transcripts(sample(model.to(torch.bfloat16))) == transcripts(sample(rounded))


@pytest.mark.gpu
@pytest.mark.parametrize("trainable", [True, False])
def test_a_decoder_follows_to_another_device(trainable):
    gpu = torch.device("cuda", 0)
    on_cpu, on_gpu, moved = (random_decoder("nvfp4-hopper-fast", device=d) for d in (CPU, gpu, CPU))
    on_gpu.load_state_dict(on_cpu.state_dict())
    for _, layer in () if trainable else moved.quantized_layers():
        layer.drop_master()
    assert transcripts(sample(moved.to(gpu))) == transcripts(sample(on_gpu))
    assert transcripts(sample(moved.to(CPU))) == transcripts(sample(on_cpu))


@pytest.mark.parametrize("recipe", recipe_names())
@pytest.mark.parametrize("experts", [False, True])
def test_without_a_master_a_layer_gives_the_same_output_and_input_gradient(recipe, experts, device):
    layer = GroupedLinear(2, 64, 32, recipe, device) if experts else Linear(64, 32, True, recipe, device)
    x, results = torch.randn(32, 64, device=device, requires_grad=True), []
    layer.sync()
    frozen = copy.deepcopy(layer)
    frozen.drop_master()
    held = frozen.store.buffers
    sync_weights(frozen)
    for module in (layer, frozen):
        torch.manual_seed(0)
        out = module(x, [20, 12]) if experts else module(x)
        results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    assert not frozen.has_master and frozen.store.buffers is held and not frozen.weight.requires_grad
    assert_same(results[1][0], results[0][0])
    # Where the backward pass reads the original, it gets the decoded weight, rounded to BF16, in its place.
    tolerance = 0.02 if get_recipe(recipe).dgrad_weight.source == "original" else 0
    assert (results[1][1] - results[0][1]).norm() <= tolerance * results[0][1].norm()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_a_model_trains_around_weights_that_have_no_master(architecture, device, tmp_path):
    model = random_decoder("nvfp4-hopper-fast", architecture, device)
    frozen = {name: layer for name, layer in model.quantized_layers() if "down_proj" not in name}
    for layer in frozen.values():
        layer.drop_master()
    policy = Policy(Models(MasterWeights(model)), recipe="nvfp4-hopper-fast")
    before = {
        name: layer.quantized_weight().expanded.float().clone() for name, layer in model.quantized_layers()
    }
    for _ in range(2):
        metrics = policy.forward_backward(policy.sample(PROMPTS, 2, 6), [1.0, -1.0] * 3)
        metrics |= policy.optim_step(lr=1e-2)
        assert metrics["gap_max_abs"] == 0 < metrics["grad_norm"] and metrics["codes_changed_share"] > 0.1
    for name, layer in model.quantized_layers():
        has_moved = not torch.equal(layer.quantized_weight().expanded.float(), before[name])
        assert has_moved == (layer.weight in policy.optimizer.inner.state) == (name not in frozen)
    for needs_masters in (lambda: model.twin("fp8"), lambda: save_model(model, None, tmp_path / "out")):
        with pytest.raises(UsageError, match="embed_tokens has no master weight"):
            needs_masters()


def test_the_head_alone_can_learn():
    model = random_decoder(backend=get_backend("reference", CPU)).randomize(0, trainable=False)
    model.set_parameter("lm_head.weight", torch.randn(272, 96))
    Learner(model).run(random_responses([(1, 2)], [4]), lambda _, logprobs: logprobs.sum())
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["lm_head.weight"]
