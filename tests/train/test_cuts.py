"""Top-p and top-k in a run, and in a Policy."""

import pytest

from fp4rl import Policy, Response
from fp4rl.errors import UsageError
from fp4rl.train import TrainConfig


@pytest.mark.parametrize(
    "dialogue",
    [{}, {"environment": "tests.support.tools:Game", "reward": "auto", "max_turns": 2}],
    ids=["plain", "dialogue"],
)
def test_a_run_samples_from_the_kept_set_at_a_gap_of_zero(make, dialogue):
    trainer = make(top_k=3, top_p=0.9, temperature=5.0, **dialogue)
    for row in trainer.train():
        # Uncut, the entropy is above 5 at this temperature. Ties may add a token to the three.
        assert row["gap_max_abs"] == 0 and row["grad_norm"] > 0 and 0 < row["entropy"] < 1.2


def test_the_kl_terms_compare_whole_distributions(make, tiny_model):
    first, second = make(top_k=3, recipe="bf16", kl_weight=0.1, teacher=str(tiny_model)).train()
    assert first["gap_max_abs"] == second["gap_max_abs"] == 0
    assert first["kl_to_start"] == 0 < second["kl_to_start"]
    # The teacher is the model rounded to BF16.
    assert first["kl_to_teacher"] < 1e-4 < second["kl_to_teacher"]


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        ({"exact": False}, "--no-exact"),
        ({"sampler_recipe": "fp8"}, "--sampler-recipe"),
        ({"sampler_noise": 0.1}, "--sampler-noise"),
        ({"updates_per_rollout": 2}, "--updates-per-rollout"),
        ({"correction": "score-centering"}, "--correction score-centering"),
    ],
)
def test_a_run_refuses_a_cut_that_would_not_hold(setting, flag):
    with pytest.raises(UsageError, match=f"top_k is 5, but must be 0 with {flag}"):
        TrainConfig(top_k=5, **setting)


def test_a_policy_learns_from_a_cut_response_only_while_its_cut_holds(tiny_model):
    policy = Policy(tiny_model, device="cpu")
    responses = policy.sample(["What is 1 + 2?"], n=2, max_new_tokens=4, temperature=3.0, top_p=0.8)
    assert policy.score(responses)[0].tolist() == responses[0].sampler_logprobs.tolist()
    with pytest.raises(UsageError, match="the policy has --no-exact"):
        Policy(tiny_model, device="cpu", exact=False).forward_backward(responses, [1, -1])
    assert policy.forward_backward(responses, [1, -1])["gap_max_abs"] == 0
    policy.optim_step(lr=1e-3)
    for verb in (policy.score, lambda stale: policy.forward_backward(stale, [1, -1])):
        with pytest.raises(UsageError, match="the weights have changed since"):
            verb(responses)
    assert policy.score([Response(responses[0].prompt_ids, responses[0].token_ids)])[0].max() < 0
