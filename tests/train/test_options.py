"""Corrections, extra logs and the dry run, through the whole trainer."""

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.json_files import write_json
from fp4rl.learner import Learner
from fp4rl.models.architecture.presets import QWEN3_4B, QWEN3_30B_A3B
from fp4rl.models.initialization import train_tokenizer
from tests.support.commands import results
from tests.support.models import save_with_tokenizer, transformers_model
from tests.support.responses import sample
from tests.support.runs import REWARDS, stored, weights


@pytest.mark.parametrize(
    "settings",
    [
        {"correction": "icepop", "icepop_low": 0.99},
        {"correction": "sequence-mask", "mask_threshold": 0.0},
        {"correction": "score-centering"},
        {"calibrate_gate": 1},
        {"correction": "none", "kl_weight": 1.0},
        {"correction": "none", "updates_per_rollout": 2},
    ],
    ids=str,
)
def test_each_option_changes_the_run_and_survives_a_resume(make, settings, device):
    shared = {"sampler_recipe": "bf16", "device": str(device), "steps": 4}
    plain, whole = make("plain", **shared, correction="none"), make("whole", **shared, **settings)
    plain.train()
    whole.train()
    assert not torch.equal(weights(plain), weights(whole))
    make("halves", **shared | {"steps": 2}, **settings).train()
    resumed = make("halves", **shared, **settings, resume=True)
    resumed.train()
    assert torch.equal(resumed.policy.calibration.depths, whole.policy.calibration.depths)
    if device.type == "cpu":
        assert stored(resumed.folder) == stored(whole.folder)


def test_the_kl_starts_at_zero_and_is_the_only_signal_under_equal_rewards(make):
    rows = make(kl_weight=0.1).train()
    assert rows[0]["kl_to_start"] == 0 < rows[1]["kl_to_start"]
    later = make(
        kl_weight=0.1, steps=3, reward=f"{REWARDS}:constant", resume=True, allow_changes=True
    ).train()
    assert later[0]["groups_with_signal"] == 0 < later[0]["grad_norm"]


def test_top_tokens_and_their_gradient_agree_with_transformers(tmp_path):
    from fp4rl.models import load_model

    theirs = transformers_model("qwen3")
    ours = load_model(save_with_tokenizer(theirs, tmp_path), "bf16", torch.device("cpu"))
    (response,) = sample(ours, [(5, 6, 7)], 1, 12, 0.9, stop_ids=(), top_tokens=8)
    factors, seen = torch.randn(12, 9), []
    Learner(ours, 0.9).run(
        [response], lambda _, logprobs: seen.append(logprobs[0]) or (logprobs[0] * factors).sum()
    )
    assert torch.equal(seen[0][:, 1:], torch.from_numpy(response.top_logprobs))
    logprobs = (theirs(torch.tensor([[5, 6, 7, *response.token_ids[:-1]]])).logits[0, 2:] / 0.9).log_softmax(
        -1
    )
    ids = torch.cat([torch.from_numpy(response.token_ids)[:, None], torch.from_numpy(response.top_ids)], 1)
    (logprobs.gather(1, ids) * factors).sum().backward()
    # BF16 activations against FP32.
    torch.testing.assert_close(seen[0][:, 1:], logprobs.topk(8).values, atol=0.1, rtol=0)
    for name in ("lm_head.weight", "layers.0.mlp.down_proj.weight"):
        wanted = theirs.get_parameter(name if "head" in name else f"model.{name}").grad
        assert (ours.get_parameter(name).grad - wanted).norm() < 0.05 * wanted.norm()


def test_a_nan_from_the_sampler_is_counted_and_skips_the_step(make, monkeypatch):
    trainer = make(steps=1)
    before, rollout = weights(trainer).clone(), trainer.policy.sample

    def spoiled(*arguments, **options):
        responses = rollout(*arguments, **options)
        responses[0].sampler_logprobs[0] = float("nan")
        return responses

    monkeypatch.setattr(trainer.policy, "sample", spoiled)
    assert trainer.train()[0]["skipped_steps"] == 1 and torch.equal(weights(trainer), before)
    assert any("1 of the sampler's log-probs are not finite" in message for message in trainer.messages)


def test_layer_statistics_are_logged_on_request_and_change_nothing(make, tiny_moe, device):
    shared = {"model": str(tiny_moe), "device": str(device), "recipe": "nvfp4", "prepare": "none"}
    plain, watched = make("plain", **shared), make(**shared, layer_stats_every=2)
    plain.train()
    watched.train()
    rows = list(watched.folder.rows("layers.jsonl"))
    assert [row["step"] for row in rows] == [2] * 8
    # A GPU adds the embedding's gradient in no fixed order.
    assert device.type == "cuda" or stored(plain.folder) == stored(watched.folder)
    for row in rows:
        # Gaussian values lose about 0.009 of their energy.
        assert 0.007 < row["weight_error"] < 0.011 and 0.003 < row["input_error"] < 0.02
        assert 0 < row["weight_underflow"] < 0.2 and 0 < row["input_saturation"] < 0.1


def test_a_warning_is_printed_and_logged(make, monkeypatch):
    monkeypatch.setattr("fp4rl.objectives.drift._LEAST_KEPT_WEIGHT", 0.9)
    trainer = make(sampler_recipe="bf16", correction="icepop", icepop_low=1.0)
    assert [row.get("warnings") for row in trainer.train()] == [["lost_gradient"], None]
    assert any(message.startswith("Warning at step 1") for message in trainer.messages)


def test_sinks_get_the_metrics(make, monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    wandb = pytest.importorskip("wandb")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rows = make(sinks=("tensorboard", "wandb")).train()
    wandb.teardown()
    events = reader.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["reward"]) for row in rows]
    assert b"gap_mean_abs" in next((tmp_path / "run/wandb").glob("offline-run-*/*.wandb")).read_bytes()


def estimate(tmp_path, shape, *flags):
    write_json(tmp_path / "config.json", shape)
    train_tokenizer(["What is 1 + 2?"], 272).save(tmp_path)
    return results(
        tmp_path,
        "train",
        "--dry-run",
        "--model",
        tmp_path,
        "--data",
        "arithmetic",
        "--out",
        tmp_path / "run",
        *flags,
    )


def test_a_dry_run_needs_no_weights_and_writes_no_run(tmp_path, capsys):
    result = estimate(
        tmp_path, QWEN3_30B_A3B, "--ranks", 1, 4, 8, 16, "--lr", "2e-6", "--max-new-tokens", 8192
    )
    memory = result["memory_gib"]
    assert result["settings"]["lr"] == 2e-6 and result["stop_ids"] == [0] and not (tmp_path / "run").exists()
    assert memory["1"]["parts"]["master weights"] == 4 * 30_532_122_624 / 2**30
    assert memory["16"]["parts"]["Adam's state"] == pytest.approx(
        memory["8"]["parts"]["Adam's state"] / 2, rel=0.01
    )
    assert [memory[ranks]["fits"] for ranks in ("1", "4", "16")] == [False, False, True]
    assert "On 4: it does not fit" in capsys.readouterr().out
    assert estimate(tmp_path, QWEN3_4B, "--recipe", "nvfp4-hopper-fast")["memory_gib"]["1"]["fits"]


def test_sgd_moves_by_the_decaying_rate_and_the_samplers_noise_stays_fixed(make, device):
    settings = {"recipe": "bf16", "optimizer": "sgd", "lr": 0.1, "weight_decay": 0, "max_grad_norm": 0}
    settings |= {"steps": 3, "decay_steps": 2, "sampler_noise": 0.05, "device": str(device)}
    trainer = make(**settings)

    def error(policy):
        return torch.cat([p.detach().flatten() for p in policy.sampler_model.parameters()]) - weights(trainer)

    before, first_error, rates = weights(trainer), error(trainer.policy), []
    assert float((first_error / before).std()) == pytest.approx(0.05, rel=0.02)
    for row in trainer.run():
        rates.append(float((weights(trainer) - before).norm()) / row["grad_norm"])
        before = weights(trainer)
        assert row["gap_mean_abs"] > 0 and torch.allclose(error(trainer.policy), first_error, atol=1e-6)
    assert rates == pytest.approx([0.1, 0.1, 0.05], rel=1e-3)
    assert torch.equal(error(make(resume=True, **settings).policy), error(trainer.policy))
    with pytest.raises(UsageError, match="decay"):
        make(resume=True, **settings | {"steps": 4})
