import pytest
import torch

from fp4rl.backends import get_backend
from fp4rl.diagnostics.align import align, stale_weights
from fp4rl.sampler import group_requests
from tests.support.commands import results
from tests.support.models import CPU, random_decoder
from tests.support.responses import PROMPTS, sample, transcripts

REQUESTS = group_requests(PROMPTS, 1, 0, 0)


def first(result):
    return tuple(result["first_difference"][key] for key in ("layer", "operation", "part"))


class Faulty:
    """A backend whose `operation` goes wrong on one call in each `period`."""

    def __init__(self, operation, spoil, call, period):
        self.inner, self.operation, self.spoil, self.call, self.period = (
            get_backend("reference", CPU),
            operation,
            spoil,
            call,
            period,
        )
        self.calls = 0

    def __getattr__(self, name):
        if name != self.operation:
            return getattr(self.inner, name)

        def faulty(*arguments):
            self.calls += 1
            result = getattr(self.inner, name)(*arguments)
            return self.spoil(result) if (self.calls - 1) % self.period == self.call else result

        return faulty


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4", "nvfp4-w4a8", "nvfp4-hopper-fast"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe-mixed"])
def test_exact_mode_is_aligned_everywhere(recipe, architecture, device):
    model = random_decoder(recipe, architecture, device)
    result = align(model, model, REQUESTS, 5)
    assert result["aligned"] and result["gap_mean_abs"] == 0
    assert {row["replayed"] for row in result["operations"] if row["operation"].endswith("_proj")} == {False}
    assert any(row["replayed"] for row in result["operations"]) == (recipe != "bf16")
    assert model.layers[0].backend is model.backend is get_backend("auto", device)


@pytest.mark.parametrize(
    ("backend", "place"),
    [
        (
            Faulty("attend_cached", lambda out: out * 1.01, 1, 2),
            ("layers.1", "self_attn.attention", "output"),
        ),
        (Faulty("rotate", lambda out: out.roll(1, -1), 1, 2), ("layers.1", "self_attn.rotary", "output")),
        (Faulty("combine", lambda out: out * 2, 0, 2), ("layers.0", "mlp.combine", "output")),
        (
            Faulty("route", lambda out: ((out[0] + 1) % 6, out[1]), 1, 2),
            ("layers.1", "mlp.routing", "experts"),
        ),
        (Faulty("sample", lambda out: (out[0], out[1] - 0.1), 0, 1), ("end", "log-probs", "output")),
    ],
)
def test_a_planted_fault_is_named(backend, place):
    learner = random_decoder("nvfp4", "qwen3-moe")
    result = align(learner, learner.twin("nvfp4", backend), REQUESTS, 5)
    assert first(result) == place and not result["stale_weights"] and result["gap_mean_abs"] > 0
    assert result["by_depth"][0]["relative_difference"] == 0
    assert (result["by_depth"][-1]["relative_difference"] > 0) == (place[0] != "end")


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"outer": "tensor"}, "outer scale"),
        ({"scales": "four_over_six_448"}, "block scales"),
        ({"rounding": "stochastic"}, "codes"),
    ],
)
def test_scales_and_codes_are_told_apart(change, part):
    learner = random_decoder(backend=get_backend("reference", CPU, exact=False))
    result = align(learner, learner.twin({"base": "nvfp4", "activation": change}), REQUESTS, 3)
    assert first(result) == ("layers.0", "input_layernorm", part)


def test_experts_are_matched_when_routing_differs():
    learner = random_decoder("nvfp4", "qwen3-moe")
    swapped = Faulty(
        "route", lambda out: (torch.stack([out[0][:, 1], out[0][:, 0]], 1), out[1].flip(1)), 0, 1
    )
    assert align(learner, learner.twin("nvfp4", swapped), REQUESTS, 5)["aligned"]


def test_a_suppressed_sync_is_named_and_a_whole_one_equals_a_fresh_model(device):
    learner, moved = random_decoder(device=device), random_decoder(device=device, seed=1)
    # In place, as an optimizer does. Loaded weights would need no sync.
    for ours, theirs in zip(learner.parameters(), moved.parameters(), strict=True):
        ours.detach().copy_(theirs)
    forgotten = learner.layers[1].mlp.down_proj
    forgotten.sync = lambda changed: None
    learner.sync()
    result = align(learner, learner, REQUESTS, 3)
    assert result["stale_weights"] == ["layers.1.mlp.down_proj.weight"] and not result["aligned"]
    del forgotten.sync
    learner.sync()
    assert stale_weights(learner, learner) == []
    assert transcripts(sample(learner)) == transcripts(sample(moved))


def test_the_command_exits_one_on_a_difference(make, tiny_model, tmp_path, device):
    command = ("align", "--model", tiny_model, "--data", "arithmetic:0-9", "--device", device)
    assert results(tmp_path, *command)["aligned"]
    cached = results(tmp_path, *command, "--no-exact", "--kv-cache", "fp8", expected=1)
    assert first(cached) == ("layers.0", "self_attn.attention", "output")
    mixed = results(tmp_path, *command, "--sampler-recipe", "bf16", expected=1)
    assert first(mixed)[:2] == ("layers.0", "input_layernorm") and not mixed["stale_weights"]
    make().train()
    assert (
        "embed_tokens.weight"
        in results(tmp_path, *command, "--sampler-model", tmp_path / "run", expected=1)["stale_weights"]
    )
