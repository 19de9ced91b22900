import gc
import weakref

import numpy as np
import pytest
import torch

from fp4rl.backends.cache import PageUse
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.nn.vocabulary import cut_logits
from fp4rl.sampler import Request, Sampler, Sampling, group_requests
from fp4rl.sampler.choosing import least_kept
from fp4rl.sampler.scheduler import Scheduler
from fp4rl.sampler.settings import stream_uniforms
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import PROMPTS, sample, sampler_logprobs, transcripts


@pytest.mark.parametrize("options", [{"max_batch": 1}, {"max_batch": 4}, {"graphs": False}], ids=str)
def test_a_response_does_not_depend_on_the_batch(device, options):
    model = random_decoder("nvfp4-hopper-fast", device=device)
    responses = sample(model)
    assert len({len(response) for response in responses}) > 2
    assert transcripts(sample(model, **options)) == transcripts(responses)
    assert transcripts(sample(model, PROMPTS[:0:-1], group_size=1)) == transcripts(
        [responses[6], responses[3]]
    )


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe"])
def test_a_full_cache_preempts_and_changes_no_sample(device, architecture):
    model = random_decoder("nvfp4-hopper-fast", architecture, device)
    requests, sampling = group_requests(PROMPTS, 2, 0, 0), Sampling(50)
    roomy, tight = Sampler(model, record_routes=True), Sampler(model, cache_tokens=192, record_routes=True)
    expected, responses = roomy.generate(requests, sampling), tight.generate(requests, sampling)
    assert roomy.preemptions == 0 < tight.preemptions
    assert transcripts(responses) == transcripts(expected)
    assert all(
        np.array_equal(ours.routes, theirs.routes) for ours, theirs in zip(responses, expected, strict=True)
    )
    with pytest.raises(UsageError, match="cache_tokens holds a cache of 64 tokens"):
        Sampler(model, cache_tokens=64).generate(requests, sampling)


def test_a_groups_prompt_is_stored_once():
    scheduler = Scheduler(8, [PageUse()])
    for ticket, request in enumerate(group_requests([range(1, 42)], 5, 0, 0)):
        scheduler.add(ticket, request, Sampling(16))
    scheduler.give_pages(scheduler.most_pages(0), 0)
    assert scheduler.admit() == [0, 1, 2, 3, 4]
    assert len(np.unique(scheduler.page_table)) == 3 + 5 == scheduler.most_pages(0) - 1


def test_streams_follow_seed_step_prompt_and_place():
    def streams(prompts=((1, 2),), seed=0, step=0):
        return [request.stream for request in group_requests(prompts, 2, seed, step)]

    assert len({*streams(), *streams(seed=1), *streams(step=1), *streams([(1, 3)])}) == 8
    assert streams([(9,), (1, 2)])[2:] == streams()
    assert len(set(streams([(1, 2)] * 2))) == 4
    uniforms = stream_uniforms(np.array(streams(), dtype=np.uint64), np.arange(20_000)[:, None])
    assert np.abs(np.sort(uniforms[:, 0]) - np.linspace(0, 1, 20_000)).max() < 0.015
    assert abs(np.corrcoef(uniforms.T)[0, 1]) < 0.03


def test_every_eos_id_ends_a_response_even_in_the_last_place(device):
    model = random_decoder(device=device)
    (tokens,) = [response.token_ids.tolist() for response in sample(model, PROMPTS[:1], 1, 6, stop_ids=())]
    assert len(set(tokens)) == 6
    for stop_ids, limit, length, finished in [
        ((tokens[3], tokens[1]), 6, 2, True),
        ((tokens[3],), 4, 4, True),
        ((tokens[3],), 3, 3, False),
    ]:
        (response,) = sample(model, PROMPTS[:1], 1, limit, stop_ids=stop_ids)
        assert (response.token_ids.tolist(), response.finished) == (tokens[:length], finished)


def test_top_p_and_top_k_normalize_over_the_kept_set(device):
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    for top_k, top_p in ((0, 0.75), (2, 1.0)):
        kept = cut_logits(logits, least_kept(logits, torch.ones(1), top_k, torch.tensor([top_p])))
        assert kept.log_softmax(-1)[0, 0] == pytest.approx(-0.4700, abs=1e-4)
    sampler, requests = Sampler(random_decoder(device=device)), group_requests(PROMPTS, 2, 0, 0)
    greedy, narrow = (
        sampler.generate(requests, Sampling(5, **options))
        for options in ({"temperature": 0}, {"top_p": 1e-6})
    )
    assert np.array_equal(greedy[0].token_ids, greedy[1].token_ids)
    assert_same(Learner(sampler.model).run(greedy).logprobs, sampler_logprobs(greedy))
    assert greedy[0].token_ids[0] == narrow[0].token_ids[0] and narrow[0].sampler_logprobs[0] == 0


@pytest.mark.parametrize("prompt", [(), (1,) * 510, (272,)])
def test_a_prompt_that_cannot_run_is_refused(prompt):
    with pytest.raises(UsageError, match="a prompt's"):
        Sampler(random_decoder()).generate([Request(prompt, 0)], Sampling(8))


def test_syncing_back_and_forth_equals_cold_loads(device):
    cold = {seed: random_decoder("nvfp4-hopper", device=device, seed=seed) for seed in (1, 2)}
    model, requests = random_decoder("nvfp4-hopper", device=device), group_requests(PROMPTS, 1, 0, 0)
    sampler, changed = Sampler(model), []
    for seed in (1, 1, 2, 1):
        model.load_state_dict(cold[seed].state_dict())
        changed.append(float(model.sync()))
        assert transcripts(sampler.generate(requests, Sampling(6))) == transcripts(
            Sampler(cold[seed]).generate(requests, Sampling(6))
        )
        for (_, ours), (_, fresh) in zip(
            model.quantized_layers(), cold[seed].quantized_layers(), strict=True
        ):
            for part, expected in zip(ours.quantized_weight(), fresh.quantized_weight(), strict=True):
                assert part is expected is None or torch.equal(part.float(), expected.float())
    assert changed[1] == 0 and min(changed[2:]) > 0.8


def test_a_sampler_that_is_dropped_frees_its_memory_at_once(device):
    sampler = Sampler(random_decoder("bf16", device=device))
    sampler.generate([Request((3, 4), 0)], Sampling(2))
    runner = weakref.ref(sampler.runner)
    del sampler
    assert runner() is None


@pytest.mark.gpu
def test_garbage_that_holds_a_graph_does_not_spoil_a_capture():
    model = random_decoder("bf16", device=torch.device("cuda", 0))
    requests, sampling = [Request((3, 4), 0)], Sampling(4)
    earlier = [Sampler(model)]
    expected = transcripts(earlier[0].generate(requests, sampling))

    def litter(*_):
        if earlier and torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            # Enough new objects to start a collection.
            _ = [[] for _ in range(2 * gc.get_threshold()[0])]

    model.register_forward_pre_hook(litter)
    assert transcripts(Sampler(model).generate(requests, sampling)) == expected
    assert not earlier and gc.isenabled()
