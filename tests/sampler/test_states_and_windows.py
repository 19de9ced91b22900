"""Recurrent states and sliding windows are caches like any other: nothing that the sampler does with them shows."""

import random

import pytest

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.cache import MOST_TOKENS_AHEAD
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.budget import CacheBudget
from fp4rl.sampler.decoding import BURST_PASSES
from tests.sampler.test_turns import contents, play
from tests.support.compare import assert_same
from tests.support.drafts import script_drafts
from tests.support.models import random_decoder
from tests.support.responses import STOP_IDS, sampler_logprobs

# No prefix, one that ends with a chunk, and one that is longer than a window's ring of pages.
PROMPTS = [(7,), tuple(range(100, 133)), tuple(range(60, 250))]
REQUESTS = group_requests(PROMPTS, 2, 0, 0)
RING = 10
"""In pages, for the window of 21 in these models."""


def assert_learner_agrees(model, responses):
    own = [Response((), r.token_ids[r.sampled], r.sampler_logprobs[r.sampled]) for r in responses]
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(own))


@pytest.fixture
def long_bursts(monkeypatch):
    """As on a GPU."""
    return lambda: monkeypatch.setitem(BURST_PASSES, "cpu", BURST_PASSES["cuda"])


@pytest.mark.parametrize("architecture", ["qwen3.5", "gemma3"])
def test_drafts_and_preemption_change_no_bit_of_long_responses(device, architecture, long_bursts):
    model = random_decoder("nvfp4-hopper-w4a8", architecture, device)
    sampling = Sampling(RING * PAGE_TOKENS + 20 if architecture == "gemma3" else 90)
    expected = Sampler(model, speculate="off").generate(REQUESTS, sampling)
    assert_learner_agrees(model, expected)
    long_bursts()
    sampler = Sampler(model, cache_tokens=192 + sampling.max_new_tokens + 4 * PAGE_TOKENS)
    script_drafts(sampler, expected, 0.85, seed=0)
    assert contents(sampler.generate(REQUESTS, sampling)) == contents(expected)
    assert sampler.preemptions
    assert sampler.tokens_per_pass > 1


@pytest.mark.parametrize("architecture", ["qwen3.5-moe", "olmo3"])
def test_a_dialogue_goes_on_from_where_its_turn_ended(device, architecture, long_bursts):
    """A burst decodes past that end, and one insertion is longer than a ring."""
    model = random_decoder("bf16", architecture, device)
    script = {"sampling": Sampling(40, STOP_IDS), "insertions": [list(range(40, 215)), [], [77]]}
    script["requests"] = REQUESTS[1:5]
    expected = play(Sampler(model, speculate="off", record_routes=True), **script)
    assert_learner_agrees(model, expected)
    long_bursts()
    assert contents(play(Sampler(model, speculate="off", record_routes=True), **script)) == contents(expected)
    sampler = Sampler(model, cache_tokens=496, record_routes=True)
    script_drafts(sampler, expected, 0.95, seed=0)
    assert contents(play(sampler, random.Random(0), **script)) == contents(expected)
    assert sampler.preemptions


def test_a_group_computes_its_prompt_once():
    model, rows = random_decoder("bf16", "qwen3.5"), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    # Most of the group starts long after the prompt's state was made.
    Sampler(model, max_batch=2, speculate="off").generate(
        group_requests(PROMPTS[1:2], 3, 0, 0), Sampling(30, STOP_IDS)
    )
    assert [count for count in rows if count > 2] == [len(PROMPTS[1]) - 1]


def test_a_response_holds_no_pages_behind_its_window():
    model = random_decoder("bf16", "mistral", sliding_window=21)
    assert RING * PAGE_TOKENS >= 21 + MOST_TOKENS_AHEAD
    sampler = Sampler(model, cache_tokens=(RING + 1) * PAGE_TOKENS)
    (response,) = sampler.generate(group_requests([(1, 2, 3)], 1, 0, 0), Sampling(200))
    assert len(response) == 200
    assert_learner_agrees(model, [response])


def test_a_tight_memory_is_shared_so_that_states_and_pages_run_out_at_about_the_same_time():
    cache = random_decoder("bf16", "qwen3.5").new_cache()
    state, page = (pool.page_bytes for pool in cache.pools)
    memory, wanted = 50 * (state + 4 * page), [201, 1601]
    budget = CacheBudget(cache, memory, None)
    budget.admit(0, 8 * PAGE_TOKENS)
    states, pages = budget.sizes(wanted, [1, 1])
    assert memory - page < states * state + pages * page <= memory
    assert states == pytest.approx(50, abs=1)
    assert CacheBudget(cache, 10 * memory, None).sizes(wanted, [1, 1]) == wanted
    # A number of tokens says nothing of the states' memory.
    states, pages = CacheBudget(cache, memory, 300 * PAGE_TOKENS).sizes(wanted, [1, 1])
    assert pages == 301 and memory - state < states * state + pages * page <= memory
    with pytest.raises(UsageError, match="free memory holds a cache of"):
        budget.admit(0, memory // page * PAGE_TOKENS)


def test_a_long_request_runs_after_short_ones_have_filled_the_memory_with_states(monkeypatch):
    model = random_decoder("bf16", "qwen3.5")
    state, page = (pool.page_bytes for pool in model.new_cache().pools)
    memory = 6 * (state + page)
    monkeypatch.setattr("fp4rl.sampler.sampler.free_bytes", lambda _: 2 * memory)
    short, (long,) = group_requests([(7,)], 9, 0, 0), group_requests([tuple(range(200))], 1, 0, 0)
    sampler = Sampler(model, speculate="off")
    tickets = [sampler.add(request, Sampling(4)) for request in short]
    sampler.step()
    assert sampler.cache.held_bytes + 13 * page > memory
    tickets.append(sampler.add(long, Sampling(4)))
    ended = {}
    while sampler.busy:
        ended |= sampler.step()
        assert sampler.cache.held_bytes <= memory
    assert_learner_agrees(model, [ended[ticket] for ticket in tickets])
