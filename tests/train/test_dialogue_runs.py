"""Whole runs whose responses have several turns."""

import pytest
import torch

from fp4rl.objectives import LossSettings, Tokens, policy_loss
from fp4rl.runs import RunFolder
from fp4rl.tasks import RewardError
from tests.support.commands import results, status, write_rows
from tests.support.runs import stored

TOOLS = "tests.support.tools"
GAME = {"environment": f"{TOOLS}:Game", "reward": "auto", "max_turns": 3, "reward_process": True}


@pytest.mark.parametrize("exact", [True, False])
def test_a_run_is_the_same_whatever_its_environments_take_and_wherever_it_resumes(
    make, monkeypatch, tmp_path, exact
):
    settings = GAME | {"exact": exact, "max_batch": 5, "prompts_per_step": 3}
    (whole := make("whole", **settings)).train()
    monkeypatch.setenv("MOST_DELAY", "0.05")
    monkeypatch.setenv("BROKEN_FILE", str(tmp_path / "broken"))
    with pytest.raises(RewardError, match=r"respond raised OSError at .*tools.py, line .* after step 1"):
        for _ in make("parts", **settings).run():
            (tmp_path / "broken").touch()
    (tmp_path / "broken").unlink()
    assert status("train", "--out", tmp_path / "parts", "--resume") == 0
    rows, rollouts, _ = stored(whole.folder)
    assert stored(RunFolder(tmp_path / "parts")) == stored(whole.folder)
    assert all(1 < row["turns"] < 3 and row["grad_norm"] > 0 for row in rows)
    assert not exact or all(row["gap_max_abs"] == 0 for row in rows)
    prompts = [tuple(row["prompt_ids"]) for row in rollouts]
    assert all(len({*prompts[at : at + 4]}) == 1 for at in range(0, len(prompts), 4))


def test_inserted_tokens_stay_out_of_the_loss_its_denominators_and_its_segments(make):
    settings = {"correction": "triage", "sampler_recipe": "fp8", "reduction": "token", "max_new_tokens": 30}
    trainer = make(**GAME, **settings, steps=1, temperature=3.0)
    (row,), rollouts = trainer.train(), list(trainer.folder.rows("rollouts.jsonl"))

    def sampled(field):
        rows = [torch.tensor(r[field])[torch.tensor(r["loss_mask"]).bool()] for r in rollouts]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    advantages, mask = torch.tensor([r["advantage"] for r in rollouts]), sampled("loss_mask")
    tokens = Tokens.of(sampled("learner_logprobs"), sampled("sampler_logprobs"), advantages, mask)
    # Only the order of FP32 sums differs.
    expected = float(policy_loss(tokens, LossSettings(correction="triage", reduction="token")))
    assert row["loss"] == pytest.approx(expected, abs=1e-6)
    assert row["gap_mean_abs"] == pytest.approx(float(tokens.gap.abs().sum() / mask.sum()), rel=1e-5)
    assert row["response_length"] == int(mask.sum()) / len(rollouts)
    assert row["inserted_tokens"] == sum(r["loss_mask"].count(0) for r in rollouts) / len(rollouts) > 0
    assert all(len(r["token_ids"]) == len(r["loss_mask"]) == len(r["learner_logprobs"]) for r in rollouts)


def test_rewards_read_their_environments_and_eval_plays_as_the_run_did(tiny_model, tmp_path):
    data, run = (
        write_rows(tmp_path / "rows.jsonl", [{"level": level} for level in range(6)]),
        tmp_path / "run",
    )
    small = ("--max-new-tokens", 4, "--device", "cpu")
    task = ("--environment", f"{TOOLS}:Game", "--max-turns", 2, "--reward", f"{TOOLS}:turns_heard")
    sizes = ("--steps", 1, "--prompts-per-step", 2, "--group-size", 4, "--reward-weights", -0.5, 2)
    files = ("--model", tiny_model, "--data", data, "--eval-data", data, "--out", run)
    assert status("train", *files, *small, *task, *sizes) == 0
    (row,), (best, worst) = (RunFolder(run).rows(log) for log in ("metrics.jsonl", "samples.jsonl"))
    assert row["rewards/turns_heard"] == row["turns"]
    assert row["reward"] == 2 * row["rewards/Game"] - 0.5 * row["turns"]
    assert (
        best["reward"] == 2 * best["rewards"]["Game"] - 0.5 * best["rewards"]["turns_heard"] > worst["reward"]
    )
    assert best["prompt"][0]["content"].startswith(" Not ")
    scored = results(
        tmp_path, "eval", "--model", run, "--data", data, "--temperature", 0, "--trust-run-code", *small
    )
    assert scored["mean"]["reward"] == row["reward/rows.jsonl"]


def test_an_environment_may_own_the_data(make):
    trainer = make(**GAME | {"reward_process": False}, data=None, steps=1)
    assert trainer.train()[0]["gap_max_abs"] == 0
    assert len({tuple(row["prompt_ids"]) for row in trainer.folder.rows("rollouts.jsonl")}) > 1
