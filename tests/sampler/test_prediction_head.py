"""Qwen3.5's own MTP head as the drafter. On a CPU these tests make room for it, which the product never does."""

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.models import load_model
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.sampler.drafts.prediction_head import DEPTH
from tests.sampler.test_states_and_windows import assert_learner_agrees
from tests.sampler.test_turns import contents, play
from tests.support.compare import relative_error
from tests.support.drafts import force_drafts
from tests.support.wrapped import save_wrapped

REQUESTS = group_requests([tuple(range(5, 25)), (7,)], 1, 0, 0)


@pytest.fixture(autouse=True)
def _room_for_drafts(monkeypatch):
    monkeypatch.setattr("fp4rl.sampler.drafts.speculator.has_room_for_drafter", lambda _: True)


@torch.no_grad()
def their_states(theirs, head, ids, drafts):
    """The head's state behind each of the drafts that follow `ids`. Each but the first reads the one before."""
    text = theirs.model.language_model
    hidden = text(torch.tensor([ids[:-1]])).last_hidden_state
    states = []
    for depth in range(DEPTH):
        following = torch.tensor([[*ids[1:], *drafts[:depth]]])
        parts = [head.pre_fc_norm_embedding(text.embed_tokens(following)), head.pre_fc_norm_hidden(hidden)]
        x = head.fc(torch.cat(parts, 2))
        angles = text.rotary_emb(x, torch.arange(x.shape[1])[None])
        states.append(head.norm(head.layers[0](x, angles))[0, -1])
        hidden = torch.cat([hidden, states[-1][None, None]], 1)
    return torch.stack(states)


def test_its_states_are_those_of_transformers_layers_after_a_prompt_and_after_inserted_ids(tmp_path):
    theirs, head = save_wrapped("qwen3.5", tmp_path)
    sampler = Sampler(load_model(tmp_path, "bf16", torch.device("cpu"), trainable=False))
    force_drafts(sampler)
    speculator, seen, states = sampler.runner.speculator, [], []
    drafts, likeliest = speculator.drafts, speculator.head.likeliest
    speculator.head.likeliest = lambda own: states.append(own[0]) or likeliest(own)

    def noted_drafts(batch, ahead=None):
        states.clear()
        made = drafts(batch, ahead)
        (sequence,) = sampler._scheduler.running_sequences()
        # No row has sampled a turn's first input, so the head has no state for it.
        if ahead is not None and sequence.generated > sequence.turn_start:
            seen.append(
                ([*sequence.prefix.tokens, *sequence.inputs], made.tokens[0].tolist(), torch.stack(states))
            )
        return made

    speculator.drafts = noted_drafts
    play(sampler, None, REQUESTS[:1], Sampling(7), [list(range(40, 49))])
    # Towards a turn's end, deeper drafts have no place in the cache.
    with_room = [case for case in seen if len(case[0]) in (21, 22, 23, 37, 38, 39)]
    assert {len(ids) > 30 for ids, _, _ in with_room} == {False, True}
    for ids, tokens, ours in with_room:
        # We round to BF16 between operations and the oracle does not.
        assert relative_error(ours, their_states(theirs, head, ids, tokens)) < 0.03


def test_with_experts_it_changes_no_token_and_adds_no_route(tmp_path, device):
    save_wrapped("qwen3.5-moe", tmp_path)
    model = load_model(tmp_path, "nvfp4-hopper-w4a8", device, trainable=False)
    expected = Sampler(model, speculate="off", record_routes=True).generate(REQUESTS, Sampling(20))
    sampler = Sampler(model, record_routes=True)
    assert sampler.runner.speculator.head is not None
    force_drafts(sampler)
    assert contents(sampler.generate(REQUESTS, Sampling(20))) == contents(expected)

    del model.carried.tensors["mtp.layers.0.self_attn.o_proj.weight"]
    with pytest.raises(
        UsageError, match=r"mtp.layers.0.self_attn.o_proj.weight is missing.*--speculate copy"
    ):
        Sampler(model)


@pytest.mark.slow
def test_the_kernels_run_a_drafted_dialogue_across_a_chunks_end(hopper, device, tmp_path):
    save_wrapped("qwen3.5", tmp_path, num_attention_heads=1, linear_num_key_heads=1, linear_num_value_heads=1)
    unchecked = type("Unchecked", (type(hopper),), {"check_attention": print, "check_delta_rule": print})()
    model = load_model(tmp_path, "nvfp4-hopper-w4a8", device, unchecked, trainable=False)
    sampler = Sampler(model)
    force_drafts(sampler)
    requests = group_requests([tuple(range(5, 19))], 2, 0, 0)
    assert_learner_agrees(model, play(sampler, None, requests, Sampling(4), [[40, 41, 42]]))
