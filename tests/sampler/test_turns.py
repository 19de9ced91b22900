"""Responses that pause, and go on after inserted ids."""

import random

import numpy as np
import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.decoding import BURST_PASSES
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import PROMPTS, STOP_IDS, sampler_logprobs

SAMPLING = Sampling(9, STOP_IDS, 0.9)
REQUESTS = group_requests(PROMPTS, 2, 0, 0)
INSERTIONS = [list(range(40, 61)), [], [STOP_IDS[0], 77]]


def play(sampler, chance=None, requests=REQUESTS, sampling=SAMPLING, insertions=INSERTIONS):
    """With `chance`, each paused response waits for a while of its own."""
    left = {sampler.add(request, sampling, pauses=True): list(insertions) for request in requests}
    paused, done = [], {}
    while len(done) < len(left):
        for ticket, response in sampler.step().items():
            if left[ticket]:
                paused.append(ticket)
            else:
                done[ticket] = response
                sampler.abort(ticket)
        for ticket in [ticket for ticket in paused if chance is None or chance.random() < 0.2]:
            paused.remove(ticket)
            sampler.resume(ticket, left[ticket].pop(0))
    assert not sampler.cache.held_bytes
    return [done[ticket] for ticket in left]


def contents(responses):
    return [{name: np.asarray(value).tolist() for name, value in vars(r).items()} for r in responses]


@pytest.mark.parametrize("architecture", ["qwen3", "granite-moe"])
def test_a_dialogue_has_the_same_bits_whenever_it_resumes_and_whatever_was_evicted(device, architecture):
    model = random_decoder("nvfp4-hopper-fast", architecture, device)
    options = {"record_routes": True, "top_tokens": 3}
    roomy, tight = Sampler(model, **options), Sampler(model, 4, cache_tokens=160, **options)
    responses = play(roomy)
    assert contents(play(tight, random.Random(0))) == contents(responses)
    assert (roomy.preemptions, tight.preemptions > 0) == (0, True)
    for response in responses:
        assert response.token_ids[~response.loss_mask].tolist() == [t for ids in INSERTIONS for t in ids]
        assert not response.sampler_logprobs[~response.loss_mask].any()
    scores = Learner(model, 0.9, micro_batch_tokens=150).run(responses)
    own = [Response((), r.token_ids[r.loss_mask], r.sampler_logprobs[r.loss_mask]) for r in responses]
    assert_same(scores.logprobs, sampler_logprobs(own))
    assert scores.flipped is None or not scores.flipped.any()


@pytest.mark.slow
def test_the_kernels_append_ids_with_the_bits_of_a_whole_pass(hopper, device):
    model = random_decoder("nvfp4-hopper-fast", "qwen3", device, hopper, num_hidden_layers=1)
    (response,) = play(Sampler(model), None, REQUESTS[4:5], Sampling(1), INSERTIONS[:1])
    expected = torch.from_numpy(response.sampler_logprobs[response.loss_mask])
    assert_same(Learner(model).run([response]).logprobs[0], expected)


def test_a_later_turn_computes_only_what_is_new():
    model, rows = random_decoder("bf16"), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    (response,) = play(Sampler(model), None, REQUESTS[:1])
    assert sum(rows) == len(response.prompt_ids) + len(response) - 1


def test_bursts_that_run_past_a_turns_end_leave_no_trace(monkeypatch):
    model = random_decoder("bf16")
    expected = contents(play(Sampler(model)))
    monkeypatch.setitem(BURST_PASSES, "cpu", 16)
    assert contents(play(Sampler(model))) == expected


def test_a_dialogue_cannot_outgrow_the_model_or_span_two_versions_of_its_weights():
    model = random_decoder("bf16")
    sampler = Sampler(model)
    ticket = sampler.add(REQUESTS[0], Sampling(1), pauses=True)
    with pytest.raises(UsageError, match="paused response"):
        sampler.resume(ticket, [1])
    assert list(sampler.step()) == [ticket]
    assert not sampler.busy
    with pytest.raises(UsageError, match="positions"):
        sampler.resume(ticket, [1] * model.config.max_positions)
    model.sync()
    sampler.resume(ticket, [1])
    with pytest.raises(UsageError, match="weights have changed during a dialogue"):
        sampler.step()
