"""The preparation that a run makes for itself."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from fp4rl.chat import Tokenizer
from fp4rl.diagnostics.kl import mean_kl
from fp4rl.errors import UsageError
from fp4rl.learner import Learner
from fp4rl.models import LoRA, load_model, locate, save_model
from fp4rl.models.network.hooks import observing_projections
from fp4rl.preparation import Preparation, PrepareConfig, compensation, read_report, stages
from fp4rl.response import Response
from fp4rl.tasks.data.arithmetic import arithmetic_problems
from fp4rl.train import TrainConfig, Trainer
from fp4rl.train.preparing import PreparationStoppedError
from tests.support.adapters import with_random_b
from tests.support.commands import results, status
from tests.support.compare import assert_same, relative_error
from tests.support.models import CPU
from tests.support.responses import random_responses, sample
from tests.support.runs import stored
from tests.train.test_defaults import chosen

RESPONSES = random_responses([(1, 2, 3)] * 2, [20, 30])


@pytest.fixture(scope="module")
def plain(tiny_model, tmp_path_factory):
    """A model with real correlations in its activations, and nothing that says who made it."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("plain") / "model")
    (folder / "fp4rl_recipe.json").unlink()
    return folder


def test_only_a_model_that_is_new_to_four_bits_is_prepared(plain, tiny_model, make, tmp_path):
    (wide := make(recipe="bf16", steps=1)).train()
    for form in ("modelopt", "bf16"):
        flags = ("--format", form, "--prompts", 2, "--max-new-tokens", 2, "--device", "cpu")
        assert status("export", tiny_model, "--out", tmp_path / form, *flags) == 0
    for model, settings, level in (
        (plain, {}, "quick"),
        (plain, {"recipe": "nvfp4-hopper-fast"}, "full"),
        (plain, {"recipe": "nvfp4-hopper-fast", "steps": 2}, "quick"),
        (plain, {"recipe": "fp8"}, "none"),
        (plain, {"recipe": "bf16", "sampler_recipe": "nvfp4-w4a16"}, "quick"),
        (wide.result, {"recipe": "nvfp4-w4a16"}, "quick"),
        (tiny_model, {}, "none"),
        (tiny_model, {"prepare": "full"}, "full"),
        (tmp_path / "modelopt", {}, "none"),
        (tmp_path / "bf16", {}, "none"),
    ):
        assert chosen(model, **settings).prepare == level, (model, settings)
    for model, recipe, cause in (
        (plain, "fp8", "no 4-bit weights"),
        (tmp_path / "modelopt", "auto", "in NVFP4"),
    ):
        with pytest.raises(UsageError, match=cause):
            chosen(model, recipe=recipe, prepare="quick")


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.usefixtures("every_stage_helps")
def test_a_run_starts_from_its_preparation_and_measures_from_the_published_weights(
    plain, make, lora_rank, device
):
    settings = {"model": str(plain), "lora_rank": lora_rank, "kl_weight": 0.1, "device": str(device)}
    trainer = make(**settings, steps=50)
    assert read_report(trainer.folder.prepared)["is_compensated"]
    start = load_model(trainer.folder.prepared, "nvfp4-hopper-w4a8", device, trainable=False)
    row = next(trainer.run())
    rollouts = [Response(r["prompt_ids"], r["token_ids"]) for r in trainer.folder.rows("rollouts.jsonl")]
    published = load_model(plain, "bf16", device, trainable=False)
    assert row["kl_from_bf16"] == pytest.approx(mean_kl(published, start, rollouts), rel=1e-4)
    assert row["gap_max_abs"] == row["kl_to_start"] == 0


@pytest.mark.usefixtures("every_stage_helps")
def test_a_lora_run_moves_with_its_base_and_its_adapter_suits_the_published_model(plain, make, tmp_path):
    (trainer := make(model=str(plain), lora_rank=2, recipe="nvfp4", steps=1, max_new_tokens=16)).train()
    logprobs = Learner(trainer.policy.model).run(RESPONSES).logprobs
    peft = json.loads((trainer.result / "adapter_config.json").read_text())
    assert peft["base_model_name_or_path"] == str(plain)
    assert "prepared in four bits" in (trainer.result / "README.md").read_text()
    ours, theirs = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "run/prepared/base", plain)
    )
    for name in (name for name in theirs if "layernorm" in name):
        assert_same(ours[name], theirs[name].bfloat16())
    assert locate(plain, trainer.result).other_base() is None
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert_same(Learner(load_model(moved, "nvfp4", CPU)).run(RESPONSES).logprobs, logprobs)
    assert status("train", "--out", moved, "--resume", "--steps", 2) == 0


@pytest.mark.parametrize("flag", ["model", "adapter"])
def test_a_users_adapter_goes_on_over_the_prepared_base(plain, make, tmp_path, flag):
    theirs = with_random_b(load_model(plain, "bf16", CPU, lora=LoRA(2)))
    save_model(theirs, Tokenizer.load(plain), tmp_path / "peft")
    for path in (tmp_path / "peft").glob("fp4rl_*"):
        path.unlink()
    settings = {"model": str(plain), flag: str(tmp_path / "peft")}
    trainer = make(**settings, steps=1)
    assert trainer.policy.model.input_moments()
    for name, parameter in theirs.adapter_parameters().items():
        assert_same(trainer.policy.masters.parameters[name], parameter)
    trainer.train()
    assert make(**settings, resume=True).train()[0]["step"] == 2


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.usefixtures("every_stage_helps")
def test_a_run_that_is_stopped_while_it_prepares_resumes_to_the_same_bits(plain, make, tmp_path, lora_rank):
    settings = {"model": str(plain), "prepare": "full", "lora_rank": lora_rank, "group_size": 48}
    (whole := make("whole", **settings)).train()

    def stop_at_the_first_step(ticks):
        for tick in ticks:
            if tick.row and tick.done == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    config = TrainConfig(**vars(whole.config) | {"out": str(tmp_path / "cut")})
    with pytest.raises(PreparationStoppedError):
        Trainer(config, watch=stop_at_the_first_step)
    with pytest.raises(UsageError, match="Add --resume"):
        make("cut", **settings)
    assert status("train", "--out", tmp_path / "cut", "--resume") == 0
    name = f"{whole.result.name}/{'adapter_model' if lora_rank else 'model'}.safetensors"
    assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_finished_preparation_is_kept_for_a_new_start_unless_it_no_longer_suits(plain, make):
    (whole := make("whole", model=str(plain))).train()
    make(model=str(plain))._release_folder()
    (again := make(model=str(plain), resume=True)).train()
    assert stored(again.folder) == stored(whole.folder) and "Preparing" not in str(again.messages)
    shutil.rmtree(again.folder.path / "checkpoints")
    other = make(model=str(plain), resume=True, allow_changes=True, recipe="nvfp4")
    assert read_report(other.folder.prepared)["settings"]["recipe"] == "nvfp4"


@pytest.mark.parametrize("recipe", ["nvfp4-hopper-w4a8", "nvfp4"])
@pytest.mark.usefixtures("every_stage_helps")
def test_compensating_from_files_a_layer_at_a_time_gives_the_same_masters(
    tiny_moe, tmp_path, monkeypatch, recipe
):
    def prepared(out):
        settings = {"data": "arithmetic:0-19", "max_new_tokens": 4, "problems": 64, "distill_steps": 0}
        config = PrepareConfig(
            model=str(tiny_moe),
            out=str(tmp_path / out),
            recipe=recipe,
            device="cpu",
            compensate="always",
            **settings,
        )
        assert Preparation(config).prepare()["is_compensated"]
        return load_file(tmp_path / out / "model.safetensors")

    resident = prepared("resident")
    monkeypatch.setattr(stages, "card_gib", lambda _: 0)
    monkeypatch.setattr(compensation, "free_bytes", lambda _: 0)
    torch.testing.assert_close(prepared("streamed"), resident, rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resident", "streamed"]


def test_a_dry_preparation_writes_nothing_and_says_what_fits(plain, tmp_path, capsys):
    command = ("prepare", "--dry-run", "--model", plain, "--data", "arithmetic:0-9", "--device", "cpu")
    found = results(tmp_path, *command, "--max-new-tokens", 8, "--out", tmp_path / "out")
    assert (
        found["fits"]
        and found["settings"]["recipe"] == "nvfp4-hopper-w4a8"
        and found["settings"]["lr"] == 1e-5
    )
    assert (
        not results(tmp_path, *command, "--card-gib", 1)["fits"] and "--lora-rank" in capsys.readouterr().out
    )
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


@pytest.mark.parametrize("choice", ["auto", "full"])
def test_an_export_with_data_prepares_a_plain_model(plain, tmp_path, device, choice, every_stage_helps):
    def error_of_export(out, *flags):
        """Of its projections' outputs. This model's KL is so small that BF16's own rounding decides it."""
        small = (
            "--recipe",
            "nvfp4-w4a16",
            "--max-new-tokens",
            4,
            "--device",
            device,
            "--out",
            tmp_path / out,
        )
        record = results(tmp_path, "export", plain, "--data", "arithmetic:0-9", *small, *flags)
        exported = load_model(tmp_path / out, "nvfp4-w4a16", device, trainable=False)
        errors = []

        def compare(name, _, x, dispatch, output):
            errors.append(relative_error(exported.get_submodule(name)(x), output))

        with observing_projections(published, compare):
            Learner(published).run(responses)
        return sum(errors), record["preparation"]

    published = load_model(plain, "bf16", device, trainable=False)
    held_out = arithmetic_problems("arithmetic:0-9:test")
    prompts = Tokenizer.load(plain).encode_prompts([problem.messages for problem in held_out])
    responses = sample(published, prompts, 4, 4, stop_ids=Tokenizer.load(plain).stop_ids)
    rounded, nothing = error_of_export("rounded", "--prepare", "none")
    prepared, stages_run = error_of_export("prepared", "--prepare", choice)
    assert nothing is None and prepared < rounded
    assert stages_run["kl_compensated"] is not None and (stages_run["kl_distilled"] is None) == (
        choice == "auto"
    )
