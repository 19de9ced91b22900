"""add(), step() and abort()."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.sampler import Request, Sampler, Sampling, group_requests
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import PROMPTS, STOP_IDS, sampler_logprobs, transcripts

SAMPLINGS = [
    Sampling(40),
    Sampling(7, temperature=0),
    Sampling(23, STOP_IDS, 0.6),
    Sampling(1, temperature=1.9),
    Sampling(18, temperature=0.8, top_k=5),
    Sampling(33, STOP_IDS[:3], 1.3, top_p=0.7),
    Sampling(12, temperature=0.05, top_p=0.9, top_k=40),
]
REQUESTS = group_requests(PROMPTS, 1, 0, 0)


def everything(response):
    return {name: np.asarray(value).tolist() for name, value in vars(response).items()}


def drain(sampler):
    ended = {}
    while sampler.busy:
        ended |= sampler.step()
    return ended


@pytest.mark.parametrize(
    ("seed", "architecture", "options"),
    [
        (0, "qwen3", {}),
        (1, "granite-moe", {"record_routes": True, "top_tokens": 3}),
        (2, "qwen3", {"cache_tokens": 128}),
        (3, "granite-moe", {"record_routes": True, "max_batch": 3}),
    ],
)
def test_requests_that_join_and_leave_at_any_time_get_the_same_bits_as_alone(
    device, seed, architecture, options
):
    model, chance = random_decoder("nvfp4-hopper-fast", architecture, device), random.Random(seed)
    sampler, alone, work, ended = Sampler(model, **options), Sampler(model, **options), {}, {}
    for stream, sampling in enumerate(chance.sample(SAMPLINGS, len(SAMPLINGS)) + SAMPLINGS[:2]):
        request = Request(chance.choice(PROMPTS), stream)
        doomed = sampler.add(Request(chance.choice(PROMPTS), 99), Sampling(60))
        work[sampler.add(request, sampling)] = request, sampling
        for _ in range(chance.randrange(3)):
            ended |= sampler.step()
        sampler.abort(doomed)
    ended |= drain(sampler)
    assert ended.keys() == work.keys() and sampler.cache.held_bytes == 0 and sampler.step() == {}
    for ticket, (request, sampling) in work.items():
        assert everything(ended[ticket]) == everything(*alone.generate([request], sampling))
        if "top_tokens" not in options:
            scored = Learner(model, sampling.temperature or 1.0).run([ended[ticket]]).logprobs
            assert_same(scored, sampler_logprobs([ended[ticket]]))


@pytest.mark.gpu
def test_a_cut_distribution_does_not_depend_on_the_size_of_the_batch():
    model = random_decoder("nvfp4-hopper-fast", device=torch.device("cuda", 0), vocab_size=49152)
    requests, sampler = group_requests(PROMPTS, 80, 0, 0), Sampler(model)
    for sampling in (Sampling(32, temperature=0.1, top_k=50), Sampling(32, top_p=0.95)):
        assert transcripts(sampler.generate(requests, sampling)[:9]) == transcripts(
            sampler.generate(requests[:9], sampling)
        )


def test_an_abort_frees_its_pages_and_may_be_repeated():
    sampler = Sampler(random_decoder(), cache_tokens=96)
    first = sampler.add(Request(PROMPTS[0], 0), Sampling(40))
    sampler.step()
    second = sampler.add(Request(tuple(range(40)), 0), Sampling(2))
    assert sampler.step() == sampler.step() == sampler.step() == {}, "the second waits for pages"
    sampler.abort(first)
    sampler.abort(first)
    assert [*sampler.step(), *sampler.step()] == [second] and not sampler.busy
    sampler.abort(second)
    sampler.abort(sampler.add(REQUESTS[0], Sampling(2)))
    assert not sampler.busy and sampler.cache.held_bytes == 0


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request((272,), 0), "a prompt's token"),
        (Request((1,), -1), "stream"),
        (Request((1,) * 99, 0), "cache"),
    ],
)
def test_a_refused_request_disturbs_no_other_and_generate_loses_none(request_, message):
    sampler = Sampler(random_decoder(), cache_tokens=96)
    wanted = transcripts(sampler.generate(REQUESTS[:1], Sampling(3)))
    ticket = sampler.add(REQUESTS[0], Sampling(3))
    with pytest.raises(UsageError, match=message):
        sampler.generate([REQUESTS[1], request_], Sampling(3))
    assert len(sampler.generate(REQUESTS[1:], Sampling(5))) == 2 and sampler.busy
    ended = sampler.step()
    assert list(ended) == [ticket] and transcripts(ended.values()) == wanted and not sampler.busy


@pytest.mark.parametrize("syncs", [True, False])
def test_responses_under_way_start_over_when_the_weights_change(device, syncs):
    model, other = (random_decoder("nvfp4-hopper", "qwen3-moe", device, seed=seed) for seed in (0, 1))
    sampler, requests = Sampler(model, record_routes=True), group_requests(PROMPTS[:1], 2, 0, 0)
    early = sampler.add(requests[0], Sampling(20))
    sampler.step()
    model.load_state_dict(other.state_dict())
    if syncs:
        model.sync()
    late, ended = sampler.add(requests[1], Sampling(20)), drain(sampler)
    wanted = Sampler(other, record_routes=True).generate(requests, Sampling(20))
    assert [everything(ended[early]), everything(ended[late])] == list(map(everything, wanted))


def test_a_step_that_fails_can_be_repeated():
    model = random_decoder()
    sampler, wanted = Sampler(model), Sampler(model).generate(REQUESTS, Sampling(6))
    tickets = [sampler.add(request, Sampling(6)) for request in REQUESTS]
    for _ in range(2):
        with model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            sampler.step()
        sampler.step()
    assert transcripts(map(drain(sampler).get, tickets)) == transcripts(wanted)


@pytest.mark.hub
def test_the_manuals_example_returns_its_request():
    manual, names = (Path(__file__).parents[2] / "docs" / "exact-mode.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["response"].prompt_ids == (1, 2, 3) and len(names["response"]) == 4
