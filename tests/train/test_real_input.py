"""Pretrained models on published data, on a CPU."""

import dataclasses

import pytest
import torch

from fp4rl.chat import Tokenizer
from fp4rl.learner import Learner
from fp4rl.models import find_model, load_model
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import load_problems
from fp4rl.train import TrainConfig, Trainer
from tests.support.compare import assert_same, relative_error
from tests.support.responses import flat_gradient, sampler_logprobs

pytestmark = pytest.mark.hub
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K, DAPO = "gsm8k/train.jsonl", "dapo-math-17k/dapo-math-17k.parquet"


def trainer(shared, out, data, **settings):
    defaults = {
        "steps": 3,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_new_tokens": 24,
        "reward": "tests.support.rewards:varied",
    }
    config = TrainConfig(
        model=SMOLLM, data=str(shared / "data" / data), out=str(out), device="cpu", **defaults | settings
    )
    return Trainer(config)


@pytest.mark.slow
def test_a_short_run_has_a_zero_gap_while_codes_change(shared, tmp_path):
    rows = trainer(
        shared, tmp_path, GSM8K, steps=2, prompts_per_step=1, group_size=4, max_new_tokens=12
    ).train()
    assert all(row["gap_max_abs"] == 0 < row["codes_changed_share"] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("data", [GSM8K, DAPO])
def test_the_gap_is_zero_at_every_step(shared, tmp_path, data):
    rows = trainer(shared, tmp_path, data).train()
    assert [row["gap_max_abs"] for row in rows] == [0, 0, 0]
    assert all(row["codes_changed_share"] > 0 for row in rows)


@pytest.mark.slow
def test_the_math_reward_moves_the_weights_and_the_gap_stays_zero(tmp_path):
    # On published problems this model is never right in so few tokens, and no weight would move.
    sums = [{"prompt": f"What is {number} + 7?", "answer": number + 7} for number in range(6)]
    sizes = {"steps": 3, "prompts_per_step": 2, "group_size": 8, "max_new_tokens": 16}
    config = TrainConfig(
        model=SMOLLM, data=sums, reward="math", last_number=True, out=tmp_path, device="cpu", **sizes
    )
    rows = Trainer(config).train()
    assert [row["gap_max_abs"] for row in rows] == [0, 0, 0]
    moved = [row["codes_changed_share"] > 0 for row in rows]
    assert moved == [row["groups_with_signal"] > 0 for row in rows]
    assert any(moved[:-1]), "a later step must sample from weights that have moved"


def policy_with_a_gap(shared, out, **settings):
    """A policy, 32 of its responses and their advantages. The first response is bad and has a deep gap."""
    run = trainer(shared, out, GSM8K, prompts_per_step=4, group_size=8, max_new_tokens=12, **settings)
    policy = run.policy
    responses = policy.sample([prompt.ids for prompt in run.collector.prompts[:4]], 8, 12)
    # The gate acts only on a bad response with a mean gap below -0.5. Whether 32 hold one depends on the CPU.
    responses[0] = dataclasses.replace(responses[0], sampler_logprobs=policy.score(responses[:1])[0] + 1)
    return policy, responses, [-1.0, 1.0] * 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"exact": False}, {"recipe": "bf16", "sampler_recipe": "nvfp4"}], ids=str
)
def test_with_a_gap_triage_acts(shared, tmp_path, settings):
    policy, responses, advantages = policy_with_a_gap(shared, tmp_path, **settings)
    metrics = policy.forward_backward(responses, advantages)
    assert min(metrics["gate_share"], metrics["repair_share"]) > 0
    # The planted gap alone would give 1 / 32.
    assert metrics["gap_mean_abs"] > 2 / 32


# Both have an exact forward pass and a BF16 backward pass. Without either, a split changes more roundings.
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "nvfp4-hopper"])
def test_micro_batches_do_not_matter_to_triages_gradient(shared, tmp_path, recipe):
    policy, responses, advantages = policy_with_a_gap(shared, tmp_path, recipe=recipe, sampler_recipe="nvfp4")
    whole = policy.forward_backward(responses, advantages)
    gradients = [flat_gradient(policy.model)]
    policy.learner.micro_batch_tokens = max(len(response.prompt_ids) for response in responses) + 8 * 12
    split = policy.forward_backward(responses, advantages)
    gradients.append(flat_gradient(policy.model))
    print(whole, split, relative_error(*gradients))
    assert (whole["micro_batches"], split["micro_batches"]) == (1, 4)
    assert min(whole["gate_share"], whole["repair_share"]) > 0
    # The backward pass rounds to BF16 in each of 30 layers, and a sum in another order flips some roundings.
    assert relative_error(*gradients) < 0.02


@pytest.mark.slow
def test_granites_experts_have_a_zero_gap_in_w4a4(shared):
    folder = find_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokenizer, model = (
        Tokenizer.load(folder),
        load_model(folder, "nvfp4", torch.device("cpu"), trainable=False),
    )
    prompts = tokenizer.encode_prompts(
        [problem.messages for problem in load_problems(shared / "data" / GSM8K)[:2]]
    )
    responses = Sampler(model).generate(group_requests(prompts, 2, 0, 0), Sampling(24, tokenizer.stop_ids))
    print(tokenizer.decode([response.token_ids.tolist() for response in responses]))
    assert_same(Learner(model).run(responses).logprobs, sampler_logprobs(responses))
