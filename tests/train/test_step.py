"""The one step, and what it says about itself."""

import pytest
import torch
import torch.distributed as dist

from fp4rl.formats.elements import count_changed_codes
from fp4rl.policy.ranks.world import RankError, World
from fp4rl.train import Engine, Sample, TrainConfig
from tests.support.commands import status
from tests.support.models import CPU, random_decoder
from tests.support.responses import PROMPTS
from tests.support.runs import weights


def test_the_trainer_the_benchmark_and_the_profiler_run_the_same_step(make, tiny_model, monkeypatch):
    calls, step, update = [], Engine.step, Engine.update
    monkeypatch.setattr(Engine, "step", lambda *given: calls.append("step") or step(*given))
    monkeypatch.setattr(Engine, "update", lambda *given: calls.append("update") or update(*given))
    bench = ("bench", "step", "update", "--shapes", "tiny", "--repeats", 1, "--no-controls")
    profile = ("profile", "--model", tiny_model, "--steps", 1, "--against", "none", "--max-new-tokens", 2)
    for run in (
        make().train,
        *(lambda c=command: status(*c, "--device", "cpu") for command in (bench, profile)),
    ):
        calls.clear()
        run()
        assert calls[:2] == ["step", "update"] and calls == calls[:2] * (len(calls) // 2)


def test_a_step_takes_another_generator_and_another_loss(device):
    config = TrainConfig(prompts_per_step=3, group_size=2, max_new_tokens=5, lr=3e-3, micro_batch_tokens=32)
    engine, seen = Engine(random_decoder(device=device), config, ()), []
    samples = [Sample(response, "", 0.0, 0.0) for response in engine.rollout(PROMPTS, 1)]

    def likelihood(rows, tokens, totals):
        seen.extend(rows.tolist())
        return -tokens.logprobs.sum() / totals.tokens

    rows = [
        engine.step(step, lambda step, clock: (samples, {"own": step}), likelihood).metrics for step in (1, 2)
    ]
    assert seen == [*range(6)] * 2 and [row["own"] for row in rows] == [1, 2]
    sampled = -sum(float(sample.response.sampler_logprobs.sum()) for sample in samples) / 30
    assert rows[1]["loss"] < rows[0]["loss"] == pytest.approx(sampled)
    assert engine.step(3, lambda step, clock: (samples, {})).update.applied == 0


@pytest.mark.parametrize("settings", [{}, {"weights": "packed"}, {"sampler_recipe": "nvfp4-hopper"}], ids=str)
def test_changed_codes_are_counted_over_all_of_a_rollouts_updates(make, device, settings):
    trainer = make(updates_per_rollout=4, device=str(device), **settings)
    layers = [layer for name, layer in trainer.engine.sampler_model.quantized_layers() if "proj" in name]
    before = [layer.synced.codes.clone() for layer in layers]
    for row in trainer.run():
        now = [layer.synced.codes.clone() for layer in layers]
        changed = int(sum(map(count_changed_codes, before, now)))
        assert 0 < changed == round(row["codes_changed_share"] * 2 * sum(codes.numel() for codes in now))
        before = now


def test_a_step_that_skips_one_of_its_updates_says_that_the_others_count(make):
    trainer = make(steps=1, updates_per_rollout=2)
    before, factors = weights(trainer), [torch.nan, 1.0]
    trainer.engine.model.norm.weight.register_hook(lambda gradient: gradient * factors.pop())
    trainer.train()
    assert not torch.equal(weights(trainer), before) and weights(trainer).isfinite().all()
    (message,) = [message for message in trainer.messages if "skipped" in message]
    assert "1 of its 2 updates changed the weights" in message and "unchanged" not in message


@pytest.mark.parametrize(
    ("error", "is_a_lost_rank"),
    [
        (RuntimeError("[pair.cc:547] Connection closed by peer [127.0.0.1]:4242"), True),
        (
            RuntimeError("[unbound_buffer.cc:78] Timed out waiting 1000ms for recv operation to complete"),
            True,
        ),
        (dist.DistBackendError("NCCL error: remote process exited or there was a network error"), True),
        (dist.DistBackendError("NCCL error: invalid usage"), False),
        (RuntimeError("ProcessGroupGloo::allreduce: invalid tensor size"), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
    ],
)
def test_only_a_lost_rank_is_reported_as_one(monkeypatch, error, is_a_lost_rank):
    def fail(tensor):
        raise error

    world = World(CPU)
    world.is_distributed = True
    monkeypatch.setattr(dist, "all_reduce", fail)
    with pytest.raises(RankError if is_a_lost_rank else type(error)):
        world.sum(torch.zeros(1), "control")
