"""The promise of exact mode: the learner's log-probs equal the sampler's, bit for bit."""

import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.recipes import get_recipe, recipe_names
from tests.support.compare import assert_same, relative_error
from tests.support.models import ARCHITECTURES, random_decoder
from tests.support.responses import flat_gradient, random_responses, sample, sampler_logprobs

EXACT_RECIPES = [name for name in recipe_names() if get_recipe(name).obstacle_to_exactness is None]


def total(indices, logprobs):
    return logprobs.sum()


def assert_zero_gap(model, **sampling):
    responses = sample(model, **sampling)
    for micro_batch_tokens, loss in ((None, total), (40, None)):
        scores = Learner(model, 0.9, micro_batch_tokens).run(responses, loss)
        assert_same(scores.logprobs, sampler_logprobs(responses))
    assert flat_gradient(model).isfinite().all()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize("recipe", EXACT_RECIPES)
def test_every_recipe_has_a_zero_gap(device, recipe, architecture):
    assert_zero_gap(
        random_decoder(recipe, architecture, device), group_size=2 if device.type == "cpu" else 24
    )


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4-hopper-fast", "nvfp4-hopper-kv4"])
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_responses_that_several_programs_decode_have_a_zero_gap(device, recipe, backend):
    model = random_decoder(
        recipe, "qwen3", device, get_backend(backend, device), max_position_embeddings=4096
    )
    assert_zero_gap(model, group_size=2, max_new_tokens=2200, stop_ids=())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_has_a_zero_gap(device, architecture):
    assert_zero_gap(random_decoder("nvfp4-hopper-fast", architecture, device))


@pytest.mark.parametrize("architecture", ["smollm3", "phi3"])
def test_an_nvfp4_cache_has_a_zero_gap_without_rotation_and_with_padded_heads(architecture):
    model = random_decoder("nvfp4-hopper-kv4", architecture)
    model.set_key_means(torch.randn(model.config.key_means_shape))
    assert_zero_gap(model)


def test_a_recipe_with_layers_in_bf16_has_a_zero_gap(device):
    recipe = {"base": "nvfp4", "bf16_first": 1, "overrides": {"down_proj": "nvfp4-w4a8"}, "kv_cache": "fp8"}
    assert_zero_gap(random_decoder(recipe, "qwen3", device))


@pytest.mark.parametrize(
    "architecture",
    [
        "qwen3-moe",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "qwen3.5-moe", "gemma3", "olmo3")),
    ],
)
def test_the_kernels_agree_with_each_other_and_with_the_reference(hopper, device, architecture):
    unchecked = type("Unchecked", (type(hopper),), {"check_attention": print, "check_delta_rule": print})()
    layers = len(ARCHITECTURES[architecture].get("layer_types", [None]))
    model = random_decoder("fp8", architecture, device, unchecked, num_hidden_layers=layers)
    responses = sample(model, [(3, 4, 5)], group_size=2, max_new_tokens=2, stop_ids=())
    scores = Learner(model, 0.9).run(responses, total)
    assert_same(scores.logprobs, sampler_logprobs(responses))
    reference = random_decoder(
        "fp8", architecture, device, get_backend("reference", device), num_hidden_layers=layers
    )
    assert relative_error(scores.logprobs, Learner(reference, 0.9).run(responses, total).logprobs) < 0.02
    # A last-bit difference flips an FP8 rounding, which is worth a few percent of that element.
    assert relative_error(flat_gradient(model), flat_gradient(reference)) < 0.15


def test_ordinary_kernels_have_a_gap(device):
    model = random_decoder("nvfp4-hopper-fast", "qwen3", device, get_backend("auto", device, exact=False))
    responses = sample(model)
    gap = (Learner(model, 0.9).run(responses, total).logprobs.cpu() - sampler_logprobs(responses)).abs()
    assert 1e-3 < gap.mean() < 0.5


def test_later_tokens_and_neighbours_do_not_change_a_tokens_logprob(device):
    model = random_decoder("nvfp4", "qwen3", device)
    long, other = random_responses([(1, 2, 3), (9,) * 50], [90, 200])
    short = type(long)(long.prompt_ids, long.token_ids[:20], long.sampler_logprobs[:20])
    assert_same(Learner(model).run([short]).logprobs[0], Learner(model).run([other, long]).logprobs[1, :20])


def test_a_per_tensor_scale_is_named_as_a_source_of_gap(device):
    with pytest.raises(UsageError, match=r"one scale per tensor.*source of gap.*--no-exact"):
        random_decoder("nvfp4-block", "qwen3", device)
    model = random_decoder("nvfp4-block", "qwen3-moe", device, get_backend("auto", device, exact=False))
    responses = sample(model)
    assert not torch.equal(
        Learner(model, 0.9).run(responses, total).logprobs.cpu(), sampler_logprobs(responses)
    )
    assert flat_gradient(model).isfinite().all()
