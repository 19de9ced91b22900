"""The Hopper kernels at the sizes of models that have never run on a GPU."""

import pytest

from fp4rl.backends import get_backend
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from tests.support.compare import assert_same, relative_error
from tests.support.models import YARN, random_decoder
from tests.support.responses import flat_gradient, sample, sampler_logprobs

HEADS = {
    "Phi-3-mini": ("phi3", {"head_dim": 96}),
    "Phi-4-mini": ("phi4-mini", {"head_dim": 128, "rope_scaling": None}),
    "SmolLM3": ("smollm3", {"head_dim": 128, "no_rope_layers": [0]}),
    "YaRN": ("qwen3", {"head_dim": 128, "rope_scaling": YARN}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_real_head_sizes_are_exact_and_agree_with_the_reference(hopper, device, name, monkeypatch):
    if device.type == "cpu":
        # The check at start-up decodes 600 tokens, which takes the interpreter minutes.
        monkeypatch.setattr("fp4rl.backends.kernels.backend.decoding_differences", lambda *_: 0)
    architecture, changes = HEADS[name]
    recipe = {"base": "bf16", "kv_cache": "fp8"}
    ours, reference = (
        random_decoder(recipe, architecture, device, backend, num_hidden_layers=1, **changes)
        for backend in (hopper, get_backend("reference", device))
    )
    responses = sample(ours, [tuple(range(20))], group_size=2, max_new_tokens=3, stop_ids=())
    scored, expected = (
        Learner(model, 0.9).run(responses, lambda _, logprobs: logprobs.sum()).logprobs
        for model in (ours, reference)
    )
    assert_same(scored, sampler_logprobs(responses))
    # The kernels round softmax weights to BF16, and the reference does not.
    assert relative_error(scored, expected) < 0.005
    assert relative_error(flat_gradient(ours), flat_gradient(reference)) < 0.03


def test_a_head_size_without_a_kernel_is_named(hopper, device):
    with pytest.raises(UsageError, match=r"head_dim is 160.*--backend reference"):
        random_decoder("bf16", "mistral", device, hopper, head_dim=160)
