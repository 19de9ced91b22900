"""The choice of loss, in a Policy and in a run."""

import dataclasses

import pytest
import torch

from fp4rl import Policy
from fp4rl.errors import UsageError
from fp4rl.experiments.demo import DemoConfig, reward_gain
from fp4rl.nn import divergence
from fp4rl.objectives import LossSettings, Tokens, policy_loss
from fp4rl.runs import RunFolder
from fp4rl.train import TrainConfig, Trainer, WarmStart
from tests.support.commands import status
from tests.support.compare import BF16_ROUNDING, assert_same, relative_error
from tests.support.models import random_decoder
from tests.support.runs import stored, weights

OWN_LOSS = """
def reinforce(logprobs, sampler_logprobs, advantages, mask):
    return -advantages[:, None] * logprobs

def mean(logprobs, sampler_logprobs, advantages, mask):
    return logprobs.mean()

def short(logprobs):
    return logprobs
"""


def reinforce(logprobs, sampler_logprobs, advantages, mask):
    return -advantages[:, None] * logprobs


@pytest.mark.parametrize("case", ["plain", "cut", "several tokens"])
def test_the_entropys_gradient_is_autograds(device, monkeypatch, case):
    monkeypatch.setattr(divergence, "_LOGITS_PER_PIECE", 3 * 272)
    head = random_decoder("bf16", device=device).head
    hidden = torch.randn(6, 96).to(device, torch.bfloat16).requires_grad_()
    logits = head(hidden).float()
    ranked = logits.detach().topk(9)
    tokens = ranked.indices[:, :3] if case == "several tokens" else ranked.indices[:, 2].contiguous()
    cutoffs = ranked.values[:, 8] if case == "cut" else None
    if case == "cut":
        # Finite, or autograd would give NaN.
        logits = logits.masked_fill(logits < cutoffs[:, None], -1e3)
    kept = torch.distributions.Categorical(logits=logits / 0.5)
    logprobs, entropy = head.logprobs(hidden, tokens, 0.5, 4, cutoffs, entropy_learns=True)
    factors = 5 * torch.randn_like(entropy)
    ours = logprobs.sum() + entropy @ factors
    theirs = kept.logits.gather(1, tokens.view(6, -1)).sum() + kept.entropy() @ factors
    assert relative_error(*(torch.autograd.grad(loss, hidden)[0] for loss in (ours, theirs))) < BF16_ROUNDING
    assert not head.logprobs(hidden, tokens, 0.5)[1].requires_grad


def test_an_entropy_bonus_raises_the_entropy_without_any_advantage(tiny_model):
    policy = Policy(tiny_model, device="cpu", recipe="bf16", entropy_weight=0.1, micro_batch_tokens=1)
    responses = policy.sample(["What is 1 + 2?", "What is 4 + 4?"], n=3, max_new_tokens=4)
    before = policy.forward_backward(responses, [0] * 6)
    assert before["loss"] == pytest.approx(-0.1 * before["entropy"]) and before["micro_batches"] > 1
    policy.optim_step(lr=1e-3)
    assert policy.forward_backward(responses, [0] * 6)["entropy"] > before["entropy"]


def test_under_gspo_a_token_that_a_correction_drops_has_no_gradient():
    logprobs = torch.full((1, 3), -1.0, requires_grad=True)
    tokens = Tokens.of(logprobs, torch.tensor([[-1.0, -9.0, -1.0]]), torch.ones(1), torch.ones(1, 3))
    policy_loss(tokens, LossSettings(loss="gspo", correction="icepop")).backward()
    assert logprobs.grad[0].tolist() == pytest.approx([-1 / 3, 0, -1 / 3])


def test_the_losses_agree_in_a_first_update_and_differ_in_later_ones(make):
    found = {}
    for updates in (1, 2):
        for loss in ("grpo", "gspo", "cispo"):
            trainer = make(f"{loss}-{updates}", loss=loss, updates_per_rollout=updates, steps=1, lr=1e-2)
            trainer.train()
            found[loss, updates] = weights(trainer)
    for loss in ("gspo", "cispo"):
        assert_same(found[loss, 1], found["grpo", 1])
        assert not torch.equal(found[loss, 2], found["grpo", 2])


def test_a_run_takes_dr_grpos_constant_and_the_leave_one_out_baseline(make):
    settings = {"reduction": "constant", "baseline": "leave-one-out", "scale_advantages": False}
    trainer = make(**settings, steps=1, temperature=3.0, max_new_tokens=6, mask_truncated=True)
    (row,), rollouts = trainer.train(), list(trainer.folder.rows("rollouts.jsonl"))
    rewards = torch.tensor([rollout["reward"] for rollout in rollouts]).view(4, 4)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten()
    assert [rollout["advantage"] for rollout in rollouts] == pytest.approx(advantages.tolist(), abs=1e-6)
    lengths = torch.tensor([len(rollout["token_ids"]) * rollout["finished"] for rollout in rollouts])
    assert 0 < row["truncated_share"] < 1 and row["loss"] != 0
    assert row["loss"] == pytest.approx(float(-(advantages * lengths).sum() / (16 * 6)), abs=1e-6)


def test_a_loss_function_is_stored_resumed_and_watched_for_edits(make, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "own.py").write_text(OWN_LOSS)
    (whole := make("whole", loss=reinforce)).train()
    (parts := make("parts", loss="own.py:reinforce", steps=1)).train()
    assert parts.folder.read_config()["loss"] == f"{file}:reinforce"
    assert status("train", "--out", "parts", "--resume", "--steps", 2) == 0
    assert f"--loss {file}:reinforce" in capsys.readouterr().out
    assert stored(RunFolder("parts")) == stored(whole.folder)
    assert all(row["grad_norm"] > 0 and "kept_weight" not in row for row in stored(whole.folder)[0])
    file.write_text(OWN_LOSS.replace("-advantages", "-2 * advantages"))
    with pytest.raises(UsageError, match=r"the code of loss .* was edited"):
        make("parts", loss="own.py:reinforce", steps=3, resume=True)


@pytest.mark.parametrize(("updates", "saved"), [(1, 1), (2, 0)])
def test_a_loss_function_that_fails_loses_no_whole_step(make, updates, saved):
    def flaky(*tensors):
        if trainer and trainer.policy.optimizer.updates == 2 * updates - 1:
            raise KeyError("late")
        return reinforce(*tensors)

    trainer = None
    trainer = make(loss=flaky, updates_per_rollout=updates)
    with pytest.raises(
        UsageError, match=f"raised KeyError at .*test_losses.py.* continue after step {saved},"
    ):
        trainer.train()
    # After a first update of two, the weights are those of no step.
    assert len(trainer.folder.checkpoints()) == saved
    if saved:
        make(loss=reinforce, resume=True, allow_changes=True).train()
        (whole := make("whole", loss=reinforce)).train()
        assert stored(trainer.folder) == stored(whole.folder)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("own.py:mean", "must return each token's loss"),
        ("own.py:short", "own.py:short raised TypeError"),
        ("own.py:reinforse", "Did you mean 'reinforce'"),
        ("absent.py:f", "FileNotFoundError"),
        ("python:<lambda>", "an object that a Python program gave"),
    ],
)
def test_a_faulty_loss_function_is_refused_before_anything_is_written(
    make, tmp_path, monkeypatch, loss, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_LOSS)
    with pytest.raises(UsageError, match=cause):
        make(loss=loss, prepare="quick")
    assert not (tmp_path / "run").exists()


MISTAKES = {
    "Did you mean 'gspo'": {"loss": "gpso"},
    "Give that as --correction": {"loss": "tis"},
    "give --reduction constant": {"loss": "dr_grpo"},
    "file.py:function": {"loss": "own.py"},
    "be another with --loss gspo": {"loss": "gspo", "correction": "score-centering"},
    "be another with --loss cispo": {"loss": "cispo", "correction": "score-centering"},
    "correction is 'tis', but must be left out": {"loss": reinforce, "correction": "tis"},
    "tis_cap is 3.0, but must come with --loss": {"loss": reinforce, "tis_cap": 3},
    "clip_high is 5.0, but must come with --loss grpo or gspo": {"loss": "cispo", "clip_high": 5},
    "come with --loss cispo": {"cispo_cap": 2},
    "come with --reduction constant": {"reduction_length": 8},
    "entropy_weight is -1": {"entropy_weight": -1},
    "baseline is 'median'": {"baseline": "median"},
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_bad_combination_is_refused_by_name(cause):
    with pytest.raises(UsageError, match=cause):
        TrainConfig(**MISTAKES[cause])


def test_a_policy_takes_its_loss_as_a_setting_or_for_one_call(tiny_model):
    with pytest.raises(UsageError, match="reduction_length"):
        Policy("unread", reduction="constant")
    policy = Policy(
        tiny_model,
        device="cpu",
        loss=lambda logprobs, *_: -logprobs,
        reduction="constant",
        reduction_length=10,
    )
    responses = policy.sample(["What is 1 + 2?"], n=2, max_new_tokens=4, temperature=2.0)
    sums = [float(response.sampler_logprobs.sum()) for response in responses]
    assert policy.forward_backward(responses)["loss"] == pytest.approx(-sum(sums) / 20)
    assert policy.forward_backward(responses, [2, 0], "cispo")["loss"] == pytest.approx(-2 * sums[0] / 20)
    assert policy.forward_backward(responses, [2, 0], "tis")["loss"] == pytest.approx(
        -2 * len(responses[0]) / 20
    )


SEVERAL_UPDATES = {"updates_per_rollout": 2}
METHODS = {
    "gspo": SEVERAL_UPDATES | {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": SEVERAL_UPDATES | {"loss": "cispo", "reduction": "token"},
    "dr. grpo": {"reduction": "constant", "scale_advantages": False},
    "leave-one-out": {"baseline": "leave-one-out", "scale_advantages": False},
    "entropy bonus": {"entropy_weight": 0.01},
    "a function": {"loss": reinforce},
    "top-p and top-k": {"top_p": 0.95, "top_k": 8},
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo's settings, once its warm start is made."""
    config = DemoConfig(out=str(tmp_path_factory.mktemp("demo")))
    list(WarmStart(config.warm_start()).run())
    return config


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_the_demos_task(demo, tmp_path, method):
    rows = Trainer(dataclasses.replace(demo.training(), out=str(tmp_path / "run"), **METHODS[method])).train()
    first, last = reward_gain(rows)
    print(f"{method}: reward {first:.2f} to {last:.2f}, last entropy {rows[-1]['entropy']:.2f}")
    # The gain that the demo itself must show.
    assert last - first >= 0.2
    assert max(row["gap_max_abs"] for row in rows) == 0
