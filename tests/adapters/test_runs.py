"""Training adapters, resuming, and finding their base again."""

import json
import pickle
import re
import shlex
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.errors import UsageError
from fp4rl.models import load_model
from fp4rl.models.architecture.presets import QWEN3_30B_A3B
from fp4rl.preparation import PrepareConfig
from fp4rl.train import TrainConfig
from fp4rl.train.resolving import resolved
from tests.support.commands import results, status
from tests.support.compare import assert_same
from tests.support.models import CPU
from tests.support.runs import REWARDS, repeatable_metrics

SMALL = ("--data", "arithmetic:0-9", "--max-new-tokens", 4, "--device", "cpu")


def outcome(trainer):
    return repeatable_metrics(trainer.folder), (trainer.result / "adapter_model.safetensors").read_bytes()


def test_a_run_holds_its_base_once_and_resumes_bit_for_bit(make, tiny_moe, device):
    settings = {"model": str(tiny_moe), "device": str(device), "lora_rank": 4, "kl_weight": 0.1, "steps": 3}
    settings["weights"] = "auto" if device.type == "cpu" else "packed"
    whole = make("whole", **settings, layer_stats_every=3)
    rows, policy = whole.train(), whole.policy
    assert {row["gap_max_abs"] for row in rows} == {0} and rows[0]["kl_to_start"] == 0 < rows[-1][
        "kl_to_start"
    ]
    assert rows[0]["kl_from_bf16"] > 0 and len(policy.optimizer.inner.state) == 2 * 4 * 2
    for name, layer in policy.model.projections().items():
        assert not layer.has_master and not layer.quantized_weight().is_expanded
        assert policy.reference.model.get_submodule(name).store is layer.store
    stored = load_file(whole.folder.checkpoints()[-1] / "lora.safetensors")
    assert stored.keys() == policy.model.adapter_parameters().keys()
    assert not [*whole.folder.path.rglob("model*")]
    make("parts", **settings | {"steps": 1}).train()
    (parts := make("parts", **settings, resume=True)).train()
    if device.type == "cpu":
        assert outcome(parts) == outcome(whole)


def test_the_experts_adapters_alone_learn_a_reward(make, tiny_moe):
    settings = {"lora_rank": 4, "lora_targets": ("experts",), "reward": f"{REWARDS}:even_tokens"}
    settings |= {"recipe": "nvfp4", "prepare": "none", "reduction": "response"}
    rows = make(
        model=str(tiny_moe), steps=20, lr=1e-2, group_size=16, warmup_steps=0, decay_steps=0, **settings
    ).train()
    # The path depends on the processor. Over eight seeds, the reward rose by 0.37 or more.
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.2


def test_a_missing_or_changed_base_is_named_and_a_moved_one_serves(make, tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    make(model=str(base), lora_rank=2, steps=1).train()
    run, moved = tmp_path / "run", base.rename(tmp_path / "moved")
    resume = ("train", "--out", run, "--resume", "--steps", 2)
    for command in (resume, ("eval", "--model", run, "--trust-run-code", *SMALL)):
        assert status(*command) == 2 and f"needs its base {str(base)!r}" in capsys.readouterr().err
    assert status(*resume, "--model", moved) == 0 and load_model(run, device=CPU).base.folder == moved
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    assert status(*resume[:-1], 3) == 2 and "model.safetensors differs" in capsys.readouterr().err
    merge = (
        "export",
        moved,
        "--adapter",
        run,
        "--merge",
        *SMALL,
        "--prompts",
        2,
        "--out",
        tmp_path / "merged",
    )
    assert status(*merge) == 2 and "--allow-other-base" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="model.safetensors differs"):
        (warning,) = results(tmp_path, *merge, "--allow-other-base", "--allow-lossy-merge")["warnings"]
    assert "model.safetensors differs" in warning


def test_an_adapter_is_continued_and_is_the_start_of_a_kl_penalty(make, tiny_model, tmp_path):
    flags = ("--model", tiny_model, "--lora-rank", 2, "--lora-targets", "q_proj,mlp", "--steps", 2)
    start = tmp_path / "start"
    assert status("warmstart", *flags, *SMALL[:2], *SMALL[4:], "--out", start) == 0
    stored = load_model(start, device=CPU).adapter_parameters()
    for index, names in enumerate(({"model": str(start)}, {"model": None, "adapter": str(start)})):
        trainer = make(f"run{index}", **names, kl_weight=0.1, lr=None)
        assert trainer.config.lr == 1e-4 and stored.keys() == trainer.policy.masters.parameters.keys()
        for name, parameter in stored.items():
            assert_same(trainer.policy.masters.parameters[name], parameter)
            assert parameter.any()
        assert trainer.train()[0]["kl_to_start"] == 0
    with pytest.raises(UsageError, match="lora_rank is 8, but must be 2 or left out"):
        make(model=str(start), lora_rank=8)


def test_a_rate_that_was_chosen_is_kept(tiny_model, tmp_path):
    def rate(*flags):
        dry = ("train", "--dry-run", "--model", tiny_model, *SMALL, *flags)
        return results(tmp_path, *dry)["settings"]["lr"]

    assert (rate(), rate("--lora-rank", 1), rate("--lora-rank", 1, "--lr", 1e-6)) == (1e-5, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": -1}, "lora_rank is -1"),
        ({"lora_alpha": 8.0}, "come with --lora-rank"),
        ({"lora_rank": 2, "lora_targets": ("q_prj",)}, "Did you mean 'q_proj'"),
        ({"lora_rank": 2, "lora_targets": ("up_proj",)}, "both gate_proj and up_proj"),
        ({"lora_rank": 2, "sampler_noise": 0.1}, "be 0 with adapters"),
        ({"adapter": "nowhere"}, "adapter is 'nowhere'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(make, tiny_moe, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        make(model=str(tiny_moe), **settings)
    assert not any(tmp_path.iterdir())


def test_a_full_run_cannot_turn_into_a_lora_run(make):
    make(steps=1).train()
    with pytest.raises(UsageError, match="cannot change to adapters"):
        make(resume=True, allow_changes=True, lora_rank=2)


def test_other_commands_take_a_lora_run(make, tmp_path):
    rows = make(lora_rank=2, lr=1e-2, recipe="bf16", sampler_recipe="nvfp4-w4a16").train()
    assert all(0 < row["gap_mean_abs"] < 0.5 for row in rows)
    run, few = tmp_path / "run", (*SMALL, "--prompts", 2)
    graded = ("eval", "--model", run, "--reward", "math", *SMALL, "--max-problems", 4)
    assert results(tmp_path, *graded)["recipe"] == "nvfp4-w4a16"
    assert results(tmp_path, "align", "--model", run, *few)["aligned"]
    base = json.loads((run / "config.json").read_text())["model"]
    assert (
        "lora"
        in results(tmp_path, "align", "--model", run, "--sampler-model", base, *few, expected=1)[
            "stale_weights"
        ][0]
    )
    measured = results(tmp_path, "mismatch", "--model", run, *few, "--sensitive", 1)
    assert measured["rows"][-1]["gap_max_abs"] == 0 and measured["sensitive"]["layers"]
    assert status("report", run, "--out", tmp_path / "page.html") == 0
    assert "bf16 with LoRA" in (tmp_path / "page.html").read_text()


def test_a_model_that_is_too_large_gets_the_lora_command_that_fits(tiny_model, tmp_path, capsys, monkeypatch):
    large = shutil.copytree(tiny_model, tmp_path / "a large model")
    (large / "config.json").write_text(json.dumps(QWEN3_30B_A3B))
    typed = ("train", "--model", large, *SMALL, "--recipe", "bf16", "--out", tmp_path / "run")
    assert not results(tmp_path, *typed, "--card-gib", 32, "--dry-run")["memory_gib"]["1"]["fits"]
    command = shlex.split(re.search("would fit: fp4rl (.*)", capsys.readouterr().out)[1])
    assert "--dry-run" not in command and command[-4:] == [
        "--lora-rank",
        "16",
        "--recipe",
        "nvfp4-hopper-w4a8",
    ]
    memory = results(tmp_path, *command, "--card-gib", 32, "--dry-run")["memory_gib"]["1"]
    assert memory["fits"] and memory["parts"]["adapters"] * 2**30 == 4 * 48 * 16 * (128 * 2304 + 6144 + 17408)
    # As `bench lora-memory`, which runs in 24 GiB. A BF16 backward pass unpacks each weight to twice the bytes.
    small = (*command, "--max-new-tokens", 1024, "--card-gib", 24, "--dry-run", "--recipe")
    fast, wide = (
        results(tmp_path, *small, recipe)["memory_gib"]["1"]
        for recipe in ("nvfp4-hopper-fast", "nvfp4-hopper")
    )
    assert fast["fits"] and wide["parts"]["logits and workspace"] == 2 * fast["parts"]["logits and workspace"]

    monkeypatch.setattr("fp4rl.train.memory_check.total_bytes", lambda _: 79 << 30)
    monkeypatch.setattr("fp4rl.train.trainer.World", lambda *_: type("Card", (), CARD))
    assert status(*typed) == 2 and re.search(
        "needs 455 GiB.*fp4rl train .* --lora-rank 16", capsys.readouterr().err
    )


def test_the_default_rate_does_not_depend_on_how_the_settings_were_copied(tiny_model):
    for kind, full in ((TrainConfig, 1e-5), (PrepareConfig, 1e-5)):

        def rate(config):
            return (resolved(config) if type(config) is TrainConfig else config.chosen()).lr

        given = {"model": str(tiny_model), "lora_rank": 8, "device": "cpu"}
        for config, wanted in ((kind(**given), 10 * full), (kind(**given, lr=full), full)):
            copies = [
                config,
                pickle.loads(pickle.dumps(config)),
                kind(**json.loads(json.dumps(asdict(config)))),
            ]
            assert [rate(copy) for copy in copies] == pytest.approx([wanted] * 3)


CARD = {"device": torch.device("cuda"), "size": 1, "is_writer": True, "is_distributed": False}
