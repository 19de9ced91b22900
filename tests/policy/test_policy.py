"""The public verbs, as a program of a user's calls them."""

import dataclasses
from typing import get_args

import numpy as np
import pytest
import torch

from fp4rl import Policy, Response
from fp4rl.errors import UsageError
from fp4rl.models import load_model
from fp4rl.objectives import Correction, LossSettings, triage_loss
from fp4rl.policy import NotFiniteError
from tests.support.commands import status
from tests.support.compare import assert_same, relative_error
from tests.support.responses import transcripts

QUESTIONS = ["What is 1 + 2?", "What is 4 + 4?"]
ADVANTAGES = [1.0, -1.0, 0.5, 0.0, 2.0, -2.5]


@pytest.fixture
def make_policy(tiny_model, device):
    return lambda model=tiny_model, **settings: Policy(model, device=str(device), **settings)


@pytest.fixture
def policy(tiny_model):
    return Policy(tiny_model, device="cpu")


def rollout(policy, **options):
    return policy.sample(QUESTIONS, **{"n": 3, "max_new_tokens": 6, "temperature": 1.7} | options)


def gradient(policy):
    return torch.cat([parameter.grad.flatten() for parameter in policy.masters.parameters.values()])


def take_gradient(policy):
    found = gradient(policy)
    policy.discard_gradients()
    return found


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in policy.masters.parameters.values()])


def train(policy, steps=1):
    for _ in range(steps):
        metrics = policy.forward_backward(rollout(policy), ADVANTAGES)
        metrics |= policy.optim_step(lr=1e-2)
    return metrics


@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "nvfp4-hopper-w4a8", "lora_rank": 4}, {"static_scales": True}], ids=str
)
def test_the_gap_is_zero_at_each_version_and_a_step_changes_the_scores(make_policy, settings):
    policy = make_policy(**settings)
    for version, temperature in enumerate((1.7, 1.0, 0.0)):
        responses = rollout(policy, temperature=temperature)
        assert {response.weight_version for response in responses} == {policy.version} == {version}
        sampled = [response.sampler_logprobs.tolist() for response in responses]
        assert [logprobs.tolist() for logprobs in policy.score(responses)] == sampled
        assert policy.forward_backward(responses, ADVANTAGES, loss="triage")["gap_max_abs"] == 0
        assert policy.optim_step(lr=1e-2)["grad_norm"] > 0
        assert [logprobs.tolist() for logprobs in policy.score(responses)] != sampled


def test_a_text_a_chat_and_ids_are_the_same_prompt(policy):
    first = policy.sample(QUESTIONS, n=2, max_new_tokens=6, seed=3)
    ids = [list(response.prompt_ids) for response in first[::2]]
    assert [response.prompt_ids for response in first] == [tuple(ids[0])] * 2 + [tuple(ids[1])] * 2
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for prompts in (chats, ids, torch.tensor(ids), [np.array(ids[0]), chats[1]], iter(QUESTIONS)):
        assert transcripts(policy.sample(prompts, n=2, max_new_tokens=6, seed=3)) == transcripts(first)
    for response in first:
        assert (
            response.text == policy.tokenizer.inner.decode(response.token_ids, skip_special_tokens=True) != ""
        )


def test_a_seed_repeats_its_responses_and_without_one_each_call_has_new_ones(policy):
    assert transcripts(rollout(policy, seed=5)) == transcripts(rollout(policy, seed=5))
    assert transcripts(rollout(policy, seed=5)) != transcripts(rollout(policy, seed=6))
    assert transcripts(rollout(policy)) != transcripts(rollout(policy))


def test_a_stop_text_ends_a_response(policy):
    (whole,) = policy.sample(QUESTIONS[:1], max_new_tokens=6, temperature=0)
    (stopped,) = policy.sample(QUESTIONS[:1], max_new_tokens=6, temperature=0, stop=whole.text[0])
    assert len(stopped) == 1 < len(whole) and stopped.finished


def test_a_loop_of_ones_own_gives_the_trainers_weights(make, policy):
    trainer = make(steps=2)
    trainer.train()
    rows = list(trainer.folder.rows("rollouts.jsonl"))
    for step in (1, 2):
        logged = [row for row in rows if row["step"] == step]
        responses = policy.sample(
            [row["prompt_ids"] for row in logged[::4]], n=4, max_new_tokens=4, seed=step
        )
        assert [response.text for response in responses] == [row["text"] for row in logged]
        policy.forward_backward(responses, [row["advantage"] for row in logged])
        policy.optim_step(lr=1e-3)
    assert_same(weights(policy), weights(trainer.policy))


@pytest.mark.parametrize("correction", [name for name in get_args(Correction) if name != "score-centering"])
def test_a_named_loss_is_the_librarys(tiny_model, correction):
    policy = Policy(tiny_model, device="cpu", recipe="bf16", sampler_recipe="nvfp4")
    responses = rollout(policy)
    metrics = policy.forward_backward(responses, ADVANTAGES, loss=correction)

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True)

    loss, wanted = triage_loss(
        padded(policy.score(responses)),
        padded([response.sampler_logprobs for response in responses]),
        torch.tensor(ADVANTAGES),
        padded([response.sampled for response in responses]),
        settings=LossSettings(correction=correction, reduction="token"),
    )
    assert metrics["loss"] == pytest.approx(float(loss), abs=1e-7) and metrics["gap_max_abs"] > 0
    assert {name: metrics[name] for name in wanted} == wanted


def test_score_centering_needs_a_policy_that_keeps_the_top_tokens(policy, tiny_model):
    with pytest.raises(UsageError, match="correction='score-centering'"):
        policy.forward_backward(rollout(policy), ADVANTAGES, loss="score-centering")
    centering = Policy(tiny_model, device="cpu", correction="score-centering", centering_tokens=4)
    for loss in ("score-centering", "tis"):
        assert centering.forward_backward(rollout(centering), ADVANTAGES, loss=loss)["gap_max_abs"] == 0
        assert take_gradient(centering).any()


def test_a_function_gets_our_masks_and_denominators(make_policy):
    def reinforce(logprobs, sampler_logprobs, advantages, mask):
        assert torch.equal(logprobs, sampler_logprobs) and advantages.shape == mask.shape[:1]
        return (-advantages[:, None] * logprobs).masked_fill(~mask, torch.nan)

    # The default's FP8 backward pass gives each micro-batch its own scale, which would hide a small error.
    policy = make_policy(recipe="nvfp4")
    responses = rollout(policy, temperature=4.0)
    assert len({len(response) for response in responses}) > 1
    policy.forward_backward(responses, ADVANTAGES, loss="none")
    named = take_gradient(policy)
    sums = [response.sampler_logprobs.sum() for response in responses]
    wanted = -np.dot(ADVANTAGES, sums) / sum(map(len, responses))
    for micro_batch_tokens in (None, 1):
        policy.learner.micro_batch_tokens = micro_batch_tokens
        metrics = policy.forward_backward(responses, ADVANTAGES, loss=reinforce)
        assert metrics["loss"] == pytest.approx(wanted, abs=1e-5)
        # The backward pass rounds to BF16, and other micro-batches sum in another order.
        assert relative_error(take_gradient(policy), named) < 0.01
    assert metrics["micro_batches"] == len(responses)


def test_gradients_add_up_until_the_step(policy):
    first, second = rollout(policy), rollout(policy)
    apart = []
    for responses in (first, second):
        policy.forward_backward(responses, ADVANTAGES)
        apart.append(take_gradient(policy))
    for responses in (first, second):
        policy.forward_backward(responses, ADVANTAGES)
        policy.score(responses)
        rollout(policy)
    # FP32 sums in another order.
    assert relative_error(gradient(policy), sum(apart)) < 1e-6
    assert policy.optim_step(lr=1e-3)["grad_norm"] == pytest.approx(
        float(sum(apart).double().norm()), rel=1e-4
    )
    with pytest.raises(UsageError, match="Call forward_backward"):
        policy.optim_step(lr=1e-3)


def test_cross_entropy_learns_the_unmasked_tokens_of_ones_own_responses(make_policy):
    policy = make_policy()
    own = [Response([5, 6], [7, 8, 9, 10], loss_mask=[0, 1, 0, 1]), Response([5], torch.tensor([11, 12, 13]))]
    scores = policy.score(own)
    assert (scores[0] != 0).tolist() == [False, True, False, True]
    losses = []
    for _ in range(8):
        metrics = policy.forward_backward(own, loss="cross_entropy")
        policy.optim_step(lr=1e-2)
        losses.append(metrics["loss"])
    assert losses[0] == pytest.approx(-np.concatenate(scores).sum() / 5) and losses[-1] < losses[0] / 2
    assert "gap_max_abs" not in metrics


def test_responses_without_sampler_logprobs_count_as_the_policys_own(policy):
    sampled = rollout(policy, temperature=1.0)
    own = [Response(response.prompt_ids, response.token_ids) for response in sampled]
    found = []
    for responses in (sampled, own, [*sampled[:3], *own[3:]]):
        policy.forward_backward(responses, ADVANTAGES, lambda ours, theirs, *_: (ours - theirs).exp())
        found.append(take_gradient(policy))
    assert_same(found[1], found[0])
    assert_same(found[2], found[0])
    with pytest.raises(UsageError, match="response 0 has no sampler_logprobs"):
        policy.forward_backward(own, ADVANTAGES, loss="triage")


def test_no_signal_or_a_gradient_that_is_not_finite_moves_no_weight(policy):
    train(policy)
    before = weights(policy)
    policy.forward_backward(rollout(policy), [0] * 6)
    assert policy.optim_step(lr=1.0)["grad_norm"] == 0
    policy.forward_backward(rollout(policy), loss=lambda logprobs, *_: logprobs * torch.inf)
    with pytest.raises(NotFiniteError):
        policy.optim_step(lr=1.0)
    assert_same(weights(policy), before)
    assert train(policy)["grad_norm"] > 0


def test_a_failed_call_leaves_no_partial_gradient(tiny_model):
    calls = []

    def fails_late(logprobs, *_):
        calls.append(1)
        return logprobs * (1 / (3 - len(calls)))

    policy = Policy(tiny_model, device="cpu", micro_batch_tokens=1)
    policy.forward_backward(rollout(policy), ADVANTAGES)
    with pytest.raises(ZeroDivisionError, match="were dropped too"):
        policy.forward_backward(rollout(policy), loss=fails_late)
    assert all(parameter.grad is None for parameter in policy.masters.parameters.values())


@pytest.mark.parametrize(
    "settings",
    [{}, {"recipe": "nvfp4-hopper-w4a8", "lora_rank": 4, "kl_weight": 0.1}, {"static_scales": True}],
    ids=str,
)
def test_a_saved_policy_is_a_model_and_with_its_optimizer_resumes(make_policy, tmp_path, device, settings):
    policy = make_policy(**settings)
    train(policy, 2)
    policy.save(tmp_path / "model")
    policy.save(tmp_path / "state", optimizer=True)
    again = {name: value for name, value in settings.items() if name != "kl_weight"}
    for folder in (tmp_path / "model", tmp_path / "state"):
        reopened = make_policy(folder, **again)
        assert transcripts(rollout(reopened, seed=1)) == transcripts(rollout(policy, seed=1))
        assert load_model(folder, device=device, trainable=False).config == policy.model.config
    assert status("generate", "--model", tmp_path / "model", "--prompt", "Hi", "--max-new-tokens", 2) == 0
    resumed = make_policy(resume=tmp_path / "state", **settings)
    assert (resumed.version, resumed.optimizer.updates) == (2, 2)
    assert transcripts(rollout(resumed)) == transcripts(rollout(policy))
    # A GPU's backward pass has no fixed order.
    if device.type == "cpu":
        train(policy), train(resumed)
        assert_same(weights(resumed), weights(policy))


def test_saving_and_resuming_refuse_what_would_lose_something(policy, tiny_model, tmp_path):
    train(policy)
    policy.save(tmp_path / "model")
    policy.save(tmp_path / "state", optimizer=True)
    with pytest.raises(UsageError, match="already holds something"):
        policy.save(tmp_path / "state")
    for settings, cause in (
        ({"resume": tmp_path / "model"}, "optimizer=True"),
        ({"resume": True}, "a saved policy's folder"),
        ({"recipe": "fp8"}, "was trained in 'nvfp4-hopper-w4a8'"),
        ({"lora_rank": 4}, "lora_rank"),
        ({"optimizer": "sgd"}, "optimizer is 'sgd'"),
    ):
        with pytest.raises(UsageError, match=cause):
            Policy(tiny_model, device="cpu", **{"resume": tmp_path / "state"} | settings)
    (tmp_path / "state/adam_exp_avg.safetensors").write_bytes(b"")
    with pytest.raises(UsageError, match=r"adam_exp_avg\.safetensors is missing or damaged"):
        Policy(tiny_model, device="cpu", resume=tmp_path / "state")


MISTAKES = {
    "must be a list of prompts": lambda policy, _: policy.sample("What is 1 + 2?"),
    "prompts is empty": lambda policy, _: policy.sample([]),
    "Put a single prompt into a list": lambda policy, _: policy.sample([5, 6, 7]),
    "prompt 0 is {'role'": lambda policy, _: policy.sample([{"role": "user", "content": "Hi"}]),
    "each have a role": lambda policy, _: policy.sample([["Hi", "there"]]),
    "a prompt's token is 9999": lambda policy, _: policy.sample([[9999]], max_new_tokens=2),
    "n is 0": lambda policy, _: policy.sample(QUESTIONS, n=0),
    "temperature is -1": lambda policy, _: policy.sample(QUESTIONS, temperature=-1),
    "responses is empty": lambda policy, _: policy.forward_backward([], []),
    "response 0 is a str": lambda policy, _: policy.score(["3"]),
    "each of the 6 responses": lambda policy, six: policy.forward_backward(six, [1.0]),
    "advantages is None": lambda policy, six: policy.forward_backward(six),
    "NaN or infinity": lambda policy, six: policy.forward_backward(six, [np.nan] * 6),
    "Did you mean 'triage'": lambda policy, six: policy.forward_backward(six, ADVANTAGES, loss="traige"),
    "each token's loss": lambda policy, six: policy.forward_backward(six, loss=lambda x, *_: x.sum()),
    "has no gradient": lambda policy, six: policy.forward_backward(six, loss=lambda x, *_: x.detach()),
    "one call takes one": lambda policy, six: policy.forward_backward(
        [six[0], dataclasses.replace(six[1], temperature=1.0)], [1, -1]
    ),
    "holds the id 9999": lambda policy, _: policy.score([Response([1], [9999])]),
    "has no prompt_ids": lambda policy, _: policy.score([Response([], [1])]),
    "all zeros": lambda policy, _: policy.score([Response([1], [2], loss_mask=[0])]),
    "positions": lambda policy, _: policy.score([Response([1], [2] * 100_000)]),
    "none for the prompt": lambda *_: Response([1], [2], loss_mask=[0, 1]),
    "only zeros and ones": lambda *_: Response([1], [2], loss_mask=[0.5]),
    "one list of token ids": lambda *_: Response([1], "two"),
    "lr is -1": lambda policy, _: policy.optim_step(lr=-1),
    "Did you mean 'lora_rank'": lambda *_: Policy("unread", lora_rnak=4),
    "Give it to optim_step": lambda *_: Policy("unread", lr=1e-4),
}


def test_each_mistake_is_named_and_changes_nothing(policy):
    responses, before = rollout(policy), weights(policy)
    for cause, mistake in MISTAKES.items():
        with pytest.raises(UsageError) as raised:
            mistake(policy, responses)
        assert cause in str(raised.value)
    assert_same(weights(policy), before)
    assert policy.version == 0 and train(policy)["gap_max_abs"] == 0


def test_under_torchrun_it_is_refused_rather_than_trained_apart(tiny_model, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    with pytest.raises(UsageError, match="runs in one process"):
        Policy(tiny_model)


def test_a_chat_with_calls_gets_the_prompt_that_train_gives_it(policy, make):
    calls = [
        {"id": name, "type": "function", "function": {"name": "price", "arguments": f'{{"item": "{name}"}}'}}
        for name in ("fig", "plum")
    ]
    chat = [{"role": "user", "content": "Fig and plum?"}, {"role": "assistant", "tool_calls": calls}]
    chat += [
        {"role": "tool", "tool_call_id": name, "content": cost}
        for name, cost in (("plum", "8"), ("fig", "3"))
    ]
    (response,) = policy.sample([chat], max_new_tokens=1)
    (prompt,) = make(data=[{"prompt": chat}]).inputs.prompts
    (text,) = policy.tokenizer.decode([response.prompt_ids])
    assert response.prompt_ids == prompt.ids and text.index('plum"') < text.index("3") < text.index("8")
