"""verl's real Ray trainer, started from its own command line."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.objectives import LossSettings, Tokens, policy_loss
from tests.outside.verl.jobs import ACTOR, GROUP, MODEL, PROMPTS, ROLLOUT, rollouts, train
from tests.support.calibration import calibrated_copy
from tests.support.commands import results

STEPS, SAVED = 32, 12
LEARNING = {f"{ACTOR}.optim.lr": 1e-3}
BY_CHANCE = {"reward.custom_reward_function.name": "by_chance"}


def require_no_gap(metrics):
    for name in ("training/rollout_probs_diff_max", "actor/fp4rl/gap_max_abs"):
        assert [row[name] for row in metrics] == [0] * len(metrics)


def tensors(folder, step, stem="model"):
    return load_file(folder / f"global_step_{step}" / "actor" / f"{stem}.safetensors")


@pytest.fixture(scope="module")
def two_ranks(model, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return folder, train(folder, model, data, "engine", 2, STEPS, LEARNING | {"trainer.save_freq": 1})


def test_on_two_ranks_the_gap_is_zero_and_the_reward_rises(two_ranks, tmp_path):
    folder, metrics = two_ranks
    require_no_gap(metrics)
    rewards = torch.tensor([row["critic/score/mean"] for row in metrics])
    print("reward, first and last quarter:", rewards[: STEPS // 4].mean(), rewards[-STEPS // 4 :].mean())
    assert len(metrics) == STEPS and rewards[-STEPS // 4 :].mean() > rewards[: STEPS // 4].mean() + 0.1
    assert len(rollouts(folder, STEPS)) == PROMPTS * GROUP
    diagnosis = results(tmp_path, "diagnose", folder / "rollouts.jsonl")
    assert diagnosis["responses"] == STEPS * PROMPTS * GROUP // 2 and diagnosis["gap_max_abs"] == 0


def test_the_first_update_is_one_ranks(two_ranks, model, data, tmp_path):
    two, theirs = two_ranks
    # The reference model runs in the recipe, so its penalty starts at 0 and has no gradient.
    settings = LEARNING | {"trainer.save_freq": 1, f"{ACTOR}.use_kl_loss": True}
    (ours,) = train(tmp_path, model, data, "engine", 1, 1, settings)
    require_no_gap([ours])
    assert ours["actor/kl_loss"] == 0
    assert rollouts(tmp_path, 1) == rollouts(two, 1)
    # Adam's first moment is the gradient times a constant. Each micro-batch's gradient is rounded to BF16.
    one, both = (
        torch.cat([t.flatten() for _, t in sorted(tensors(f, 1, "adam_exp_avg").items())])
        for f in (tmp_path, two)
    )
    print("relative difference of the gradients:", (one - both).norm() / one.norm())
    assert one.norm() > 0 and (one - both).norm() < 0.01 * one.norm()
    assert ours["actor/grad_norm"] == pytest.approx(theirs[0]["actor/grad_norm"], rel=0.005)
    assert ours["actor/loss"] == pytest.approx(theirs[0]["actor/loss"], abs=1e-6)


def test_a_checkpoint_resumes_and_is_a_model_for_our_commands(two_ranks, model, data, tmp_path):
    folder, uninterrupted = two_ranks
    settings = LEARNING | {"trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1}
    shutil.copytree(folder / f"global_step_{SAVED}", tmp_path / f"global_step_{SAVED}")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(str(SAVED))
    metrics = train(tmp_path, model, data, "engine", 2, SAVED + 2, settings)
    require_no_gap(metrics)
    assert [row["step"] for row in metrics] == [SAVED + 1, SAVED + 2]
    assert rollouts(tmp_path, SAVED + 1) == rollouts(folder, SAVED + 1)
    # verl deals responses to ranks as they arrive, so sums have another order.
    assert metrics[0]["actor/grad_norm"] == pytest.approx(uninterrupted[SAVED]["actor/grad_norm"], rel=0.005)
    assert not (tmp_path / f"global_step_{SAVED + 1}" / "actor").exists()
    last = tmp_path / f"global_step_{SAVED + 2}" / "actor"
    evaluation = results(tmp_path, "eval", "--model", last, "--data", "arithmetic:0-2", "--max-new-tokens", 6)
    assert evaluation["recipe"] == "nvfp4"


def test_adapters_over_a_calibrated_base_with_a_reference_and_validation(model, data, tmp_path):
    calibrated_copy(model, tmp_path / "base")
    settings = BY_CHANCE | {
        "fp4rl.recipe": "nvfp4-hopper-w4a8",
        f"{MODEL}.lora_rank": 4,
        f"{ACTOR}.optim.lr": 1e-2,
        # The first step's rate is 0, so both of its updates still see the reference itself.
        f"{ACTOR}.optim.lr_warmup_steps": 1,
        f"{ACTOR}.use_kl_loss": True,
        f"{ACTOR}.ppo_mini_batch_size": PROMPTS // 2,
        "trainer.save_freq": 3,
        "trainer.test_freq": 3,
    }
    metrics = train(tmp_path / "run", tmp_path / "base", data, "engine", 2, 3, settings)
    require_no_gap(metrics)
    assert metrics[-1]["actor/kl_loss"] > metrics[0]["actor/kl_loss"] == 0
    assert any(name.startswith("val-core") for name in metrics[-1])
    saved = tmp_path / "run" / "global_step_3" / "actor"
    assert (saved / CALIBRATION_FILE).exists() and not (saved / "config.json").exists()
    assert "calibrated block scales" in (tmp_path / "run" / "output.txt").read_text()


def test_the_loss_alone_has_the_whole_updates_denominators(model, data, tmp_path):
    settings = BY_CHANCE | {
        f"{ROLLOUT}.name": "outside",
        f"{ROLLOUT}.tensor_model_parallel_size": 1,
        f"{ROLLOUT}.n": 3,
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 4,
        f"{ACTOR}.strategy": "fsdp2",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4,
        f"{ACTOR}.use_torch_compile": False,
        f"{ACTOR}.fsdp_config.use_torch_compile": False,
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"{MODEL}.use_remove_padding": False,
        f"+{MODEL}.override_config.attn_implementation": "sdpa",
        "data.max_response_length": 300,
        "+fp4rl.repair_weight": 3.0,
    }
    (metrics,) = train(tmp_path, model, data, "loss", 2, 1, settings)
    rows, learner = rollouts(tmp_path, 1), AutoModelForCausalLM.from_pretrained(model)

    def live(row):
        logits = learner(torch.tensor([row["prompt_ids"] + row["token_ids"]])).logits[
            0, len(row["prompt_ids"]) - 1 : -1
        ]
        return logits.log_softmax(1).gather(1, torch.tensor(row["token_ids"])[:, None])[:, 0]

    def padded(name):
        return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True)

    sampled, old, advantages = (
        padded("sampler_logprobs"),
        padded("learner_logprobs"),
        torch.tensor([row["advantage"] for row in rows]),
    )
    logprobs = pad_sequence(list(map(live, rows)), batch_first=True)
    # verl's own values, with the gradient of this FP32 model.
    tokens = Tokens.of(old + logprobs - logprobs.detach(), sampled, advantages, sampled != 0)
    loss, unrepaired = (
        policy_loss(tokens, LossSettings(reduction="token", clip_high=0.2, repair_weight=weight))
        for weight in (3.0, 0)
    )
    assert len(rows) == 3 * PROMPTS and loss - unrepaired > 0.01
    assert metrics["actor/pg_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["actor/fp4rl/gap_mean_abs"] == pytest.approx(
        float(tokens.gap.abs().sum() / tokens.mask.sum())
    )
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(learner.parameters())))
    # FP32 sums in another order.
    assert metrics["actor/grad_norm"] == pytest.approx(float(norm), rel=1e-3)
