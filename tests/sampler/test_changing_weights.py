"""A response comes from one set of weights, however they change while it is under way."""

import pytest

from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import LoRA
from fp4rl.nn import sync_weights
from fp4rl.sampler import Sampler, Sampling, group_requests
from tests.support.adapters import adapted_decoder, with_random_b
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import PROMPTS, random_responses, sampler_logprobs, transcripts

RECIPE = "nvfp4-hopper"
REQUESTS = group_requests(PROMPTS[1:], 1, 0, 0)
OTHER_TEXTS = random_responses([(1, 2)], [4])


def adapted(device, **options):
    return adapted_decoder(RECIPE, "qwen3", device, num_hidden_layers=1, **options)


def sharing_adapters(model):
    second = adapted(model.device)
    second.set_adapters(model.lora, model.adapters())
    return second


def triple_b(model):
    for adapter in model.adapters().values():
        adapter.b.detach().mul_(3)


def change_b_and_sync(model):
    triple_b(model)
    sync_weights(model)


def change_b_and_sync_a_second_decoder(model):
    change_b_and_sync(sharing_adapters(model))


def set_other_adapters(model):
    other = adapted(model.device, lora=LoRA(8))
    model.set_adapters(other.lora, other.adapters())


def remove_adapters(model):
    model.set_adapters(None, {})


def load_adapters(model):
    other = with_random_b(adapted(model.device), deviation=0.1)
    model.load_state_dict(other.adapter_parameters(), strict=False)


def load_base(model):
    other = random_decoder(RECIPE, device=model.device, seed=1, num_hidden_layers=1)
    model.load_state_dict(other.state_dict(), strict=False)


def change_a_norm_and_sync(model):
    model.norm.weight.detach().mul_(2)
    sync_weights(model)


CHANGES = [
    change_b_and_sync,
    change_b_and_sync_a_second_decoder,
    set_other_adapters,
    remove_adapters,
    load_adapters,
    load_base,
    change_a_norm_and_sync,
]


def score(model):
    Learner(model).run(OTHER_TEXTS)


def differentiate(model):
    Learner(model).run(OTHER_TEXTS, lambda _, logprobs: logprobs.sum())
    model.zero_grad()


def sample_elsewhere(model):
    Sampler(model).generate(REQUESTS, Sampling(1))


def score_without_adapters(model):
    lora = model.lora
    adapters = model.adapters()
    remove_adapters(model)
    score(model)
    model.set_adapters(lora, adapters)


def change_b_without_a_sync(model):
    triple_b(model)
    score(model)


NO_CHANGES = [score, differentiate, sample_elsewhere, score_without_adapters, change_b_without_a_sync]


def under_way(model):
    """A sampler whose responses have had one burst of three, and their sampling."""
    sampler = Sampler(model)
    sampling = Sampling(3 * sampler.runner.burst_steps)
    for request in REQUESTS:
        sampler.add(request, sampling)
    assert sampler.step() == {}
    return sampler, sampling


def finish(sampler):
    """The responses, and how many more steps they took."""
    ended = {}
    steps = 0
    while sampler.busy:
        ended |= sampler.step()
        steps += 1
    return [ended[ticket] for ticket in sorted(ended)], steps


def between_turns(model):
    sampler = Sampler(model)
    ticket = sampler.add(REQUESTS[0], Sampling(1), pauses=True)
    assert list(sampler.step()) == [ticket]
    return sampler, ticket


@pytest.mark.parametrize("change", CHANGES)
def test_responses_start_over_after_a_change(device, change):
    model = adapted(device)
    sampler, sampling = under_way(model)
    before = Sampler(model).generate(REQUESTS, sampling)
    change(model)
    responses, steps = finish(sampler)
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(responses))
    assert transcripts(responses) == transcripts(Sampler(model).generate(REQUESTS, sampling))
    assert transcripts(responses) != transcripts(before)
    assert steps == 3


@pytest.mark.parametrize("change", CHANGES)
def test_a_dialogue_is_refused_after_a_change(device, change):
    model = adapted(device)
    sampler, ticket = between_turns(model)
    change(model)
    sampler.resume(ticket, [1])
    with pytest.raises(UsageError, match="weights have changed during a dialogue"):
        sampler.step()
    sampler.abort(ticket)
    responses = sampler.generate(REQUESTS, Sampling(2))
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(responses))


@pytest.mark.parametrize("action", NO_CHANGES)
def test_responses_go_on_if_nothing_was_synced(device, action):
    model = adapted(device)
    sampler, _ = under_way(model)
    action(model)
    responses, steps = finish(sampler)
    assert steps == 2
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(responses))


def test_a_dialogue_goes_on_when_a_second_decoder_catches_up_with_an_earlier_load(device):
    model = adapted(device)
    second = sharing_adapters(model)
    load_base(second)
    sampler, ticket = between_turns(model)
    score(second)
    sampler.resume(ticket, [1])
    assert len(sampler.step()[ticket]) == 3


def test_a_decoder_that_was_never_synced_starts_over_after_a_load():
    model = random_decoder(RECIPE, num_hidden_layers=1)
    twin = model.twin("bf16", sync=False)
    sampler, _ = under_way(twin)
    load_base(model)
    responses, steps = finish(sampler)
    assert steps == 3
    assert_same(Learner(twin).run(responses).logprobs, sampler_logprobs(responses))
