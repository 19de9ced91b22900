"""The one step, and what it says about itself."""

import pytest
import torch
import torch.distributed as dist

from fp4rl import Policy
from fp4rl.formats.elements import count_changed_codes
from fp4rl.policy.ranks.world import RankError, World
from tests.support.commands import status
from tests.support.models import CPU
from tests.support.runs import weights


def test_every_command_that_learns_is_a_client_of_the_policy(make, tiny_model, tmp_path, monkeypatch):
    calls = []

    def record(verb):
        original = getattr(Policy, verb)

        def recorded(*arguments, **options):
            calls.append(verb)
            return original(*arguments, **options)

        monkeypatch.setattr(Policy, verb, recorded)

    verbs = ["forward_backward", "optim_step", "sync"]
    for verb in verbs:
        record(verb)
    start = ("--model", tiny_model, "--data", "arithmetic:0-3")
    for command in (
        ("train", *start, "--steps", 1, "--max-new-tokens", 2, "--group-size", 2, "--out", tmp_path / "run"),
        ("warmstart", *start, "--steps", 2, "--out", tmp_path / "warm"),
        ("prepare", *start, "--distill-steps", 2, "--max-new-tokens", 2, "--out", tmp_path / "prepared"),
        ("bench", "step", "update", "--shapes", "tiny", "--repeats", 1, "--no-controls"),
        ("profile", *start, "--steps", 1, "--against", "none", "--max-new-tokens", 2),
    ):
        calls.clear()
        assert status(*command, "--device", "cpu") == 0
        assert calls == verbs * max(len(calls) // 3, 1), command


@pytest.mark.parametrize("settings", [{}, {"weights": "packed"}, {"sampler_recipe": "nvfp4-hopper"}], ids=str)
def test_changed_codes_are_counted_over_all_of_a_rollouts_updates(make, device, settings):
    trainer = make(updates_per_rollout=4, device=str(device), **settings)
    layers = [layer for name, layer in trainer.policy.sampler_model.quantized_layers() if "proj" in name]
    before = [layer.quantized_weight().codes.clone() for layer in layers]
    for row in trainer.run():
        now = [layer.quantized_weight().codes.clone() for layer in layers]
        changed = int(sum(map(count_changed_codes, before, now)))
        assert 0 < changed == round(row["codes_changed_share"] * 2 * sum(codes.numel() for codes in now))
        before = now


def test_a_step_that_skips_one_of_its_updates_says_that_the_others_count(make):
    trainer = make(steps=1, updates_per_rollout=2)
    before, factors = weights(trainer), [torch.nan, 1.0]
    trainer.policy.model.norm.weight.register_hook(lambda gradient: gradient * factors.pop())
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
