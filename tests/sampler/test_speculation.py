"""Drafts change how many passes a response takes, and nothing else."""

import random
from types import SimpleNamespace

import pytest
import torch

from fp4rl.backends.reference import ReferenceBackend
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.decoding import BURST_PASSES
from fp4rl.sampler.drafts import costs
from fp4rl.sampler.stops import StopTexts
from fp4rl.sampler.verifying import LONGEST_RUN, accept, share_rows
from tests.sampler.test_turns import contents, play
from tests.support.adapters import adapted_decoder
from tests.support.compare import assert_same
from tests.support.drafts import script_drafts
from tests.support.models import random_decoder
from tests.support.responses import PROMPTS, STOP_IDS, sampler_logprobs

REQUESTS = group_requests(PROMPTS, 2, 0, 0)


CASES = {
    "fp8 cache": ("nvfp4-hopper-w4a8", "qwen3", {}),
    "nvfp4 cache, top-p": ("nvfp4-hopper-kv4", "qwen3", {"top_p": 0.8}),
    "bf16 cache, greedy": ("bf16", "smollm3", {"temperature": 0}),
    "experts, top-k": ("nvfp4", "granite-moe", {"top_k": 9}),
    "adapters": ("nvfp4-hopper-fast", "qwen3-moe", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_drafts_that_are_right_wrong_or_partly_right_change_no_bit(device, case, monkeypatch):
    recipe, architecture, settings = CASES[case]
    build = adapted_decoder if case == "adapters" else random_decoder
    model = build(recipe, architecture, device)
    # Over two pages and a tile of keys, with stop tokens anywhere in a run.
    sampling, options = Sampling(45, STOP_IDS[:2], **settings), {"record_routes": True, "top_tokens": 2}
    plain = Sampler(model, speculate="off", **options)
    expected = plain.generate(REQUESTS, sampling)
    assert plain.tokens_per_pass == 1
    if device.type == "cpu":
        monkeypatch.setitem(BURST_PASSES, "cpu", 3)
    gains = []
    for seed, right_share in enumerate([0, 0.7, 1] if case == "fp8 cache" else [0.7]):
        sampler = Sampler(model, **options)
        script_drafts(sampler, expected, right_share, seed)
        assert contents(sampler.generate(REQUESTS, sampling)) == contents(expected)
        gains.append(sampler.tokens_per_pass)
    assert gains == sorted(set(gains))
    assert gains[-1] > 1


def test_dialogues_with_drafts_survive_a_cache_that_runs_out(device):
    model = random_decoder("nvfp4-hopper-fast", "granite-moe", device)
    expected = play(Sampler(model, record_routes=True, speculate="off"))
    sampler = Sampler(model, 4, cache_tokens=160, record_routes=True)
    script_drafts(sampler, expected, 0.8, seed=0)
    assert contents(play(sampler, random.Random(0))) == contents(expected)
    assert sampler.preemptions
    # On a GPU each of these turns ends within a burst, and such bursts are not counted.
    assert sampler.tokens_per_pass > 1 or device.type == "cuda"


def test_a_stop_text_ends_a_response_in_the_middle_of_a_run():
    model = random_decoder("bf16")
    (whole,) = Sampler(model, speculate="off").generate(REQUESTS[:1], Sampling(20))
    tokenizer = SimpleNamespace(decode=lambda rows, special_tokens: ["".join(f"<{t}>" for t in rows[0])])
    text = "<{}><{}>".format(*whole.token_ids[10:12])
    sampler = Sampler(model)
    script_drafts(sampler, [whole], 1, seed=0)
    (response,) = sampler.generate(REQUESTS[:1], Sampling(20, stop_texts=StopTexts([text], tokenizer)))
    assert response.finished
    assert response.token_ids.tolist() == whole.token_ids[:12].tolist()
    assert response.sampler_logprobs.tolist() == whole.sampler_logprobs[:12].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4-hopper-w4a8", "nvfp4-hopper-kv4"])
def test_runs_across_the_end_of_a_span_have_the_learners_bits(kernels, device, recipe):
    shape = {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 4096,
    }
    model = random_decoder(recipe, "qwen3", device, kernels, **shape)
    chance = random.Random(0)
    requests = group_requests([chance.choices(range(272), k=length) for length in (3, 990, 2011)], 3, 0, 0)
    expected = Sampler(model, speculate="off").generate(requests, Sampling(150))
    sampler = Sampler(model)
    script_drafts(sampler, expected, 0.8, seed=0)
    responses = sampler.generate(requests, Sampling(150))
    assert contents(responses) == contents(expected)
    assert sampler.tokens_per_pass > 1.5
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(responses))


@pytest.mark.parametrize("seed", range(5))
def test_rows_go_to_the_likeliest_drafts_and_only_unbroken_runs_stand(seed):
    generator = torch.Generator().manual_seed(seed)
    # Few values, so that many tie.
    chances = (torch.randint(3, (9, LONGEST_RUN - 1), generator=generator) / 2).cumprod(1)
    room = torch.randint(12, (9,), generator=generator)
    drafts = torch.randint(2, chances.shape, generator=generator)
    for count in (9, 20, 9 * LONGEST_RUN):
        rows = share_rows(chances, room, count)
        lengths = rows.starts.diff().tolist()
        assert rows.places.tolist() == [s * LONGEST_RUN + i for s, n in enumerate(lengths) for i in range(n)]
        assert all(length or not own_room for length, own_room in zip(lengths, room, strict=True))
        usable = [(s, i) for s in range(9) for i in range(1, min(LONGEST_RUN, room[s]))]
        taken = [chances[s, i - 1] for s, i in usable if i < lengths[s]]
        left = [chances[s, i - 1] for s, i in usable if i >= lengths[s]]
        assert min(taken, default=1) >= max(left, default=0)
        chosen = torch.randint(2, (count,), generator=generator)
        _, accepted = accept(rows, chosen, drafts, room)
        for s, run in enumerate(chosen.split(lengths)):
            standing = [i for i in range(min(len(run), room[s])) if torch.equal(run[:i], drafts[s, :i])]
            assert accepted[s] == len(standing)


@pytest.fixture
def planned_as_on_a_gpu(device, monkeypatch):
    """Returns a sampler whose two layers cost as much as a real model's 36, and the list of its bursts."""
    speeds = costs._SPEEDS["cuda"]
    monkeypatch.setitem(costs._SPEEDS, device.type, speeds._replace(layer_seconds=18 * speeds.layer_seconds))
    monkeypatch.setitem(BURST_PASSES, device.type, BURST_PASSES["cuda"])
    # With weights this small a token follows from the last alone, so greedy text soon loops.
    sampler = Sampler(random_decoder("bf16", device=device).randomize(0, deviation=0.002), speculate="copy")
    run, bursts = sampler.runner.run, []

    def untimed_run(burst):
        """The tiny model's real timings would undo those costs."""
        decoded = run(burst)
        bursts.append(
            SimpleNamespace(
                rows=burst.drafted_rows, passes=burst.passes, has_forecast=decoded.chances is not None
            )
        )
        return decoded._replace(seconds=None)

    sampler.runner.run = untimed_run
    return sampler, bursts


def test_text_that_repeats_itself_is_drafted_and_random_text_after_it_is_not(planned_as_on_a_gpu):
    sampler, bursts = planned_as_on_a_gpu
    sampler.generate(REQUESTS[:2], Sampling(400, temperature=0))
    assert sampler.tokens_per_pass > 1.5
    sampler.generate(group_requests(PROMPTS, 16, 0, 0), Sampling(300))
    passes = [burst.rows for burst in bursts for _ in range(burst.passes)]
    assert not any(passes[-8:])


def test_random_text_gets_no_drafts_and_ever_fewer_forecasts(planned_as_on_a_gpu):
    sampler, bursts = planned_as_on_a_gpu
    sampler.generate(group_requests(PROMPTS[:1], 16, 0, 0), Sampling(400))
    assert not any(burst.rows for burst in bursts[-16:])
    assert sum(burst.has_forecast for burst in bursts[-16:]) == 2


def test_drafts_are_off_where_a_row_depends_on_the_others():
    assert Sampler(random_decoder("bf16")).speculate == "copy"
    assert Sampler(random_decoder("bf16", backend=ReferenceBackend(exact=False))).speculate == "off"
    with pytest.raises(UsageError, match="speculate is 'ngram'"):
        Sampler(random_decoder("bf16"), speculate="ngram")
