import json
import os
import shutil
import signal

import pytest
import torch

from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import MOMENTS, Optimizer, OptimizerSettings
from fp4rl.runs import RunFolder
from fp4rl.tasks import RewardError
from tests.support.compare import assert_same
from tests.support.models import random_decoder
from tests.support.responses import transcripts
from tests.support.runs import REWARDS, stored, weights

PUBLIC_METRICS = {
    "step",
    "reward",
    "gap_mean_abs",
    "gap_max_abs",
    "entropy",
    "grad_norm",
    "gate_share",
    "response_length",
}
PUBLIC_METRICS |= {"tokens_per_pass", "time_rollout", "time_reward", "time_update", "time_sync", "time_step"}


def test_a_run_writes_its_records(make, device):
    trainer = make(device=str(device), eval_data=("arithmetic:0-9:test",))
    rows = trainer.train()
    assert [row["step"] for row in trainer.folder.rows("metrics.jsonl")] == [1, 2]
    assert all(
        row.keys() >= PUBLIC_METRICS and row["gap_max_abs"] == 0 < row["codes_changed_share"] for row in rows
    )
    assert "start_accuracy/arithmetic:0-9:test" in rows[0] and "accuracy/arithmetic:0-9:test" in rows[1]
    rollouts = list(trainer.folder.rows("rollouts.jsonl"))
    assert [(row["step"], row["weight_version"]) for row in rollouts] == [(1, 0)] * 16 + [(2, 1)] * 16
    assert all(
        row["sampler_logprobs"] == row["learner_logprobs"] and row["reward"] == sum(row["token_ids"]) % 7
        for row in rollouts
    )
    config = trainer.folder.read_config()
    assert (config["backend"], config["kv_cache"], config["format_version"]) == (
        trainer.policy.model.backend.name,
        "fp8",
        1,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"recipe": "nvfp4-block", "exact": False},
        {"sampler_recipe": "fp8", "updates_per_rollout": 2, "resample_rounds": 1, "reward": "math"},
    ],
    ids=["exact", "stochastic", "dapo"],
)
def test_six_steps_equal_three_and_three(make, settings):
    whole = make("whole", steps=6, prompts_per_step=20, **settings)
    whole.train()
    make(steps=3, prompts_per_step=20, **settings).train()
    resumed = make(steps=6, prompts_per_step=20, resume=True, **settings)
    assert [row["step"] for row in resumed.run()] == [4, 5, 6]
    assert stored(resumed.folder) == stored(whole.folder)


@pytest.mark.parametrize(
    ("model", "recipe"),
    [("tiny_model", "nvfp4-hopper"), ("tiny_model", "nvfp4"), ("tiny_moe", "nvfp4-hopper-fast")],
)
def test_the_restored_state_and_next_rollout_are_bit_equal(make, device, request, model, recipe):
    shared = {"model": str(request.getfixturevalue(model)), "recipe": recipe, "device": str(device)}
    first = make(**shared)
    first.train()
    resumed = make(**shared, steps=3, resume=True)
    assert resumed.policy.optimizer.updates == first.policy.optimizer.updates == 2
    assert resumed.collector.drawing.order.position == first.collector.drawing.order.position
    assert_same(weights(resumed), weights(first))
    for kind in MOMENTS:
        for (_, ours), (_, theirs) in zip(
            *(t.policy.optimizer.moments(kind) for t in (resumed, first)), strict=True
        ):
            assert_same(ours, theirs)
    ours, theirs = (
        t.policy.sample([prompt.ids for prompt in t.collector.prompts[:4]], 4, 4) for t in (resumed, first)
    )
    assert transcripts(ours) == transcripts(theirs)


def test_a_crash_repeats_no_row_and_a_half_written_checkpoint_is_ignored(make):
    whole, crashed = make("whole", steps=5), make(steps=5, save_every=2)
    whole.train()
    steps = crashed.run()
    assert [next(steps)["step"] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(UsageError, match="another process"):
        make(steps=5, resume=True).train()
    steps.close()
    half_written = shutil.copytree(crashed.folder.checkpoint(2), f"{crashed.folder.checkpoint(3)}.partial")
    os.truncate(f"{half_written}/model.safetensors", 100)
    with (crashed.folder.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "rew')
    make(steps=5, resume=True).train()
    assert stored(crashed.folder) == stored(whole.folder)
    assert [path.name for path in sorted(crashed.folder.path.glob("checkpoints/*"))] == [
        "step-000002",
        "step-000005",
    ]


def test_sigterm_saves_and_stops(make):
    trainer = make(steps=9)
    for _ in trainer.run():
        os.kill(os.getpid(), signal.SIGTERM)
    assert (trainer.stop_signal, trainer.folder.checkpoints()) == (
        signal.SIGTERM,
        [trainer.folder.checkpoint(1)],
    )


def test_a_changed_setting_is_named_and_refused(make):
    make().train()
    with pytest.raises(UsageError, match=r"lr was 0\.001 and is now 0\.5.*other problems.*--allow-changes"):
        make(steps=3, resume=True, lr=0.5, data="arithmetic:0-8")
    assert len(make(steps=3, resume=True, lr=1e-4, allow_changes=True).train()) == 1
    RunFolder(make("newer").folder.path).path.mkdir()
    (make("newer").folder.path / "config.json").write_text('{"format_version": 2}')
    with pytest.raises(UsageError, match="Upgrade fp4rl"):
        make("newer", resume=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"reward": f"{REWARDS}:constant", "resample_rounds": 2, "max_new_tokens": 16}, "got the reward 0.1"),
        # Cold, since at temperature 1 a response can end on its first token.
        (
            {"max_new_tokens": 1, "mask_truncated": True, "temperature": 0.25},
            "--mask-truncated leaves them out",
        ),
    ],
)
def test_a_batch_without_signal_is_explained_and_moves_nothing(make, settings, cause):
    trainer = make(steps=1, **settings)
    before, (row,) = weights(trainer), trainer.train()
    assert_same(weights(trainer), before)
    assert (row["loss"], row["grad_norm"], row["groups_sampled"]) == (
        0,
        0,
        4 * (1 + settings.get("resample_rounds", 0)),
    )
    assert cause in trainer.no_signal_cause and trainer.no_signal_cause in trainer.messages[-1]


def test_dynamic_sampling_and_the_length_penalty(make):
    trainer = make(steps=1, reward="math", resample_rounds=20)
    assert trainer.train()[0]["groups_sampled"] > 4
    assert [row["advantage"] != 0 for row in trainer.folder.rows("rollouts.jsonl")] == [True] * 16
    penalized = make(
        "penalized",
        steps=1,
        prompts_per_step=8,
        reward=f"{REWARDS}:constant",
        overlong_penalty=True,
        max_new_tokens=3,
    )
    penalized.train()
    signs = {
        (len(row["token_ids"]) == 3, row["advantage"] < 0)
        for row in penalized.folder.rows("rollouts.jsonl")
        if row["advantage"]
    }
    assert signs == {(True, True), (False, False)}


def test_another_sampler_recipe_has_a_gap_and_follows_the_weights(make):
    trainer = make(recipe="bf16", sampler_recipe="nvfp4")
    assert all(row["gap_mean_abs"] > 0 and row["codes_changed_share"] > 0 for row in trainer.train())
    synced, fresh = (
        model.layers[0].mlp.down_proj.quantized_weight()
        for model in (trainer.policy.sampler_model, trainer.policy.model.twin("nvfp4"))
    )
    assert_same(synced.codes, fresh.codes)


def test_a_generation_config_does_not_change_sampling(make, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "opinionated")
    (model / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "top_p": 0.1, "temperature": 0.01, "do_sample": True})
    )
    plain, opinionated = make("plain"), make(model=str(model))
    plain.train(), opinionated.train()
    assert stored(opinionated.folder) == stored(plain.folder)


def test_long_prompts_are_skipped_aloud(make, tmp_path):
    rows = [{"prompt": text, "label": "1"} for text in ("What is 1 + 0?", "9" * 5000)]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = make(data=str(tmp_path / "d.jsonl"))
    assert len(trainer.collector.prompts) == 1 and "Skipped 1 of 2 prompts" in trainer.messages[0]


def test_a_non_finite_gradient_never_reaches_the_weights(make):
    trainer = make(steps=9)
    before = weights(trainer)
    trainer.policy.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(Fp4rlError, match="3 steps in a row"):
        trainer.train()
    assert_same(weights(trainer), before)
    assert [(row["skipped_steps"], row["grad_norm"]) for row in trainer.folder.rows("metrics.jsonl")] == [
        (1, None),
        (2, None),
        (3, None),
    ]


def test_a_reward_that_fails_or_hangs_keeps_the_run(make):
    trainer = make(steps=9, reward=f"{REWARDS}:fails_on_the_third_step")
    with pytest.raises(RewardError, match=r"ZeroDivisionError.*--resume"):
        trainer.train()
    assert trainer.folder.checkpoints() == [trainer.folder.checkpoint(2)]
    with pytest.raises(RewardError, match="--reward-timeout"):
        make("hung", reward=f"{REWARDS}:hangs", reward_timeout=0.1).train()


def test_small_updates_add_up_in_the_master_weights(device):
    model = random_decoder(device=device, num_hidden_layers=1)
    weight = model.layers[0].mlp.down_proj.weight
    weight.data.fill_(0.02)
    optimizer = Optimizer(model.master_parameters(), OptimizerSettings(weight_decay=0))
    for _ in range(100):
        weight.grad = -torch.ones_like(weight)
        optimizer.step(MasterWeights(model).gradient_norm(), 1e-6)
    assert float(weight.detach().mean()) - 0.02 == pytest.approx(1e-4, rel=0.01)
    first_moment = optimizer.inner.state[weight]["exp_avg"]
    assert float(first_moment.norm()) == pytest.approx(1.0, rel=0.01), "the gradient is clipped to norm 1"
