"""What a run chooses when it is given a model, data and a folder alone."""

import dataclasses
import json
import shutil

import pytest
import torch

from fp4rl import Policy
from fp4rl.cli.eval import _options as eval_options
from fp4rl.cli.replying import parse_as_in_run
from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.models import ModelConfig, automatic
from fp4rl.models.files.static_scales import SCALES_FILE
from fp4rl.preparation import PrepareConfig
from fp4rl.runs import RunFolder
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.serving.settings import ChatSettings
from fp4rl.train import TrainConfig, Trainer, length
from fp4rl.train.config import FIRST_DEFAULTS
from fp4rl.train.inputs import Inputs
from fp4rl.train.length import _shortest_lengths
from fp4rl.train.resolving import resolved
from tests.support.commands import results, status
from tests.support.drafts import script_drafts
from tests.support.models import random_decoder, save_with_tokenizer, transformers_model
from tests.support.published import PUBLISHED
from tests.support.responses import STOP_IDS
from tests.support.runs import REWARDS

W4A8 = "nvfp4-hopper-w4a8"
TINY = ("--data", "arithmetic:0-9", "--device", "cpu", "--prompts-per-step", 4, "--group-size", 2)


def chosen(model, **settings):
    return resolved(TrainConfig(model=str(model), data="arithmetic:0-9", device="cpu", **settings))


def test_the_bare_command_gets_the_studys_settings(tiny_moe, tmp_path):
    dry = ("train", "--dry-run", "--model", tiny_moe, "--data", "arithmetic:0-9", "--device", "cpu")
    settings = results(tmp_path, *dry)["settings"]
    wanted = {"recipe": W4A8, "kv_cache": "fp8", "static_scales": False, "prepare": "quick", "lr": 1e-5}
    wanted |= {
        "warmup_steps": 5,
        "decay_steps": 20,
        "prompts_per_step": 32,
        "group_size": 8,
        "reduction": "token",
    }
    assert settings.items() >= wanted.items()
    static = results(tmp_path, *dry, "--static-scales")["settings"]
    assert (static["recipe"], static["static_scales"], static["prepare"]) == ("nvfp4", True, "full")


@pytest.mark.parametrize(("capability", "recipe"), [((8, 0), "nvfp4-w4a16"), ((8, 9), W4A8), ((9, 0), W4A8)])
def test_a_card_without_fp8_gets_bf16_activations(monkeypatch, capability, recipe):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert automatic.default_recipe(torch.device("cuda", 0)) == recipe


def test_a_model_keeps_its_own_recipe_cache_and_scales_in_every_command(make, tmp_path):
    own = {"base": "nvfp4", "name": "last-in-bf16", "bf16_last": 1}
    (trainer := make(recipe=own, static_scales=True, steps=1)).train()
    start = trainer.result
    config = chosen(start)
    assert (config.recipe, config.static_scales, config.prepare) == ("last-in-bf16", True, "none")
    assert (
        not chosen(start, static_scales=False).static_scales and not chosen(start, recipe=W4A8).static_scales
    )
    policy = Policy(start, device="cpu")
    assert policy.model.recipe.name == "last-in-bf16" and policy.scales
    small = ("--model", start, "--data", "arithmetic:0-3", "--device", "cpu", "--batch-size", 4)
    commands = {"warmstart": ("--steps", 1), "prepare": ("--distill-steps", 1, "--max-new-tokens", 2)}
    for command, flags in commands.items():
        assert status(command, *small, *flags, "--out", tmp_path / command) == 0
        assert (tmp_path / command / SCALES_FILE).exists() and chosen(
            tmp_path / command
        ).recipe == config.recipe
    (cached := make("cached", recipe="nvfp4", kv_cache="fp8", steps=1)).train()
    assert (
        chosen(cached.result).kv_cache == "fp8" and chosen(cached.result, kv_cache="bf16").kv_cache == "bf16"
    )


def test_a_stored_recipe_whose_name_is_taken_keeps_its_contents(tiny_model, tmp_path):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "fp4rl_recipe.json"
    stored = json.loads(path.read_text())
    stored["recipe"] |= {"name": "fp8", "bf16_first": 1}
    path.write_text(json.dumps(stored))
    recipe = chosen(path.parent).with_cache()
    assert (recipe.weight.format, recipe.bf16_first) == ("nvfp4", 1)


def test_a_run_resumes_with_what_it_stored_and_a_default_decay_follows_its_end(make):
    make(steps=2, recipe="fp8", lr=3e-4, warmup_steps=3).train()
    config = make(steps=40, resume=True, lr=None, max_new_tokens=None).config
    assert (config.recipe, config.lr, config.warmup_steps, config.decay_steps) == ("fp8", 3e-4, 3, 0)
    assert config.max_new_tokens == 4
    next(make("default", steps=12, save_every=1).run())
    assert make("default", steps=100, resume=True).config.decay_steps == 20


def scripted_lengths(monkeypatch, lengths):
    monkeypatch.setattr(
        length,
        "_shortest_lengths",
        lambda _, __, sampling: [min(n, sampling.max_new_tokens) for n in lengths],
    )


@pytest.mark.parametrize(("needed", "limit"), [(9, 512), (600, 1024), (1200, 2048), (9000, 4096)])
def test_the_length_leaves_room_beyond_the_first_samples(make, tmp_path, monkeypatch, needed, limit):
    model = save_with_tokenizer(transformers_model("qwen3", max_position_embeddings=8192), tmp_path / "model")
    scripted_lengths(monkeypatch, [1, needed])
    assert make(model=str(model), max_new_tokens=None, prepare="none").config.max_new_tokens == limit


def test_the_length_is_sampled_once_stored_and_changes_no_response(make, monkeypatch):
    (first := make(max_new_tokens=None, steps=1)).train()
    assert first.folder.read_config()["max_new_tokens"] == 512 and "Nine tenths of 16" in first.messages[1]
    (typed := make("typed", max_new_tokens=512, steps=1)).train()
    assert list(first.folder.rows("rollouts.jsonl")) == list(typed.folder.rows("rollouts.jsonl"))
    scripted_lengths(monkeypatch, [1000])
    assert make(max_new_tokens=None, resume=True).config.max_new_tokens == 512


def test_the_length_stays_within_positions_cache_and_memory(tiny_moe, tmp_path):
    model = shutil.copytree(tiny_moe, tmp_path / "model")
    shape = json.loads((model / "config.json").read_text())

    def longest(card_gib, positions=1 << 16, **settings):
        (model / "config.json").write_text(json.dumps(shape | {"max_position_embeddings": positions}))
        config = chosen(model, **settings)
        inputs = Inputs(config, print)
        found = length.longest_allowed(config, inputs, 1, card_gib)
        estimate = length.estimate(dataclasses.replace(config, max_new_tokens=found), inputs, 1, card_gib)
        return found, max(len(prompt.ids) for prompt in inputs.prompts), estimate

    found, prompt, _ = longest(80, positions=2000)
    assert found + prompt == 2000 and 512 < longest(80, cache_tokens=1024)[0] < 1024 - prompt
    found, _, roomy = longest(80)
    assert found == 16384
    found, _, tight = longest(80 - roomy.available + roomy.least - 1e-3)
    assert 512 < found < 16384 and tight.fits


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--max-new-tokens", 1, "--temperature", 0.25), "100% of the responses were cut off at 1 tokens"),
        (("--max-new-tokens", 16, "--reward", f"{REWARDS}:constant"), "Every response got the reward 0.1"),
    ],
)
def test_a_run_without_signal_fails_and_its_report_leads_with_the_cause(
    tiny_model, tmp_path, capsys, flags, cause
):
    run = tmp_path / "run"
    command = ("train", "--model", tiny_model, *TINY, "--no-reward-process", "--out", run, *flags)
    assert status(*command, "--steps", 2) == 1
    printed = capsys.readouterr().out
    assert cause in printed and "signal 0/4" in printed and "truncated " in printed
    assert (run / "model").is_dir() and status("report", run, "--out", tmp_path / "page.html") == 0
    body = (tmp_path / "page.html").read_text().partition("</h1>")[2]
    assert cause in body.partition("</p>")[0]


def test_a_long_run_without_signal_stops_early_and_can_go_on(make):
    settings = {"steps": 100, "prompts_per_step": 8, "group_size": 2, "max_new_tokens": 1}
    with pytest.raises(Fp4rlError, match="none of 10 steps had anything to learn from"):
        make(**settings, reward=f"{REWARDS}:constant").train()
    resumed = make(**settings | {"steps": 11, "max_new_tokens": 4}, resume=True, allow_changes=True)
    assert resumed.no_signal_cause and len(resumed.train()) == 1 and resumed.no_signal_cause is None


def test_a_healthy_run_gets_no_notice_but_its_kl(make):
    (trainer := make()).train()
    assert [message.split()[0] for message in trainer.messages] == ["KL"]


def test_a_run_from_before_preparations_resumes_without_one(make, tmp_path):
    make(steps=1).train()
    run = RunFolder(tmp_path / "run")
    record = run.read_config()
    run.write_config(
        {name: value for name, value in record.items() if name not in ("prepare", "static_scales")}
    )
    assert make(resume=True).config.prepare == "none"
    with pytest.raises(UsageError, match="began with --prepare none"):
        make(resume=True, allow_changes=True, prepare="quick")


def test_a_program_that_relied_on_the_first_defaults_resumes_its_run(tiny_model, tmp_path, capsys):
    given = {"model": tiny_model, "data": "arithmetic:0-9", "out": tmp_path / "run", "device": "cpu"}
    given |= {
        "reward": f"{REWARDS}:varied",
        "reward_process": False,
        "prompts_per_step": 1,
        "max_new_tokens": 2,
    }
    first = {name: value for name, value in FIRST_DEFAULTS.items() if name not in given}
    Trainer(TrainConfig(**given, **first, steps=1)).train()
    config = Trainer(TrainConfig(**given, steps=2, resume=True)).config
    assert {name: getattr(config, name) for name in first} == first
    assert status("train", "--out", given["out"], "--resume", "--group-size", 8) == 2
    assert "group_size was 16 and is now 8" in capsys.readouterr().err


@pytest.mark.parametrize(("trained", "used"), [(4, 1024), (1536, 1536)])
def test_eval_and_generate_do_not_cut_off_a_run_that_needed_more_tokens(make, trained, used):
    (trainer := make(steps=1, max_new_tokens=trained)).train()
    model = ["--model", str(trainer.folder.path)]
    assert eval_options([*model, "--data", "arithmetic", "--reward", "math"]).max_new_tokens == used
    assert parse_as_in_run(ChatSettings, "generate", model).max_new_tokens == used


def test_drafts_do_not_change_the_lengths_that_choose_the_limit():
    model, requests = random_decoder("bf16"), group_requests([(3, 4)], 20, 0, 0)
    sampling = Sampling(40, STOP_IDS)
    responses = Sampler(model, speculate="off").generate(requests, sampling)
    for seed in range(3):
        sampler = Sampler(model)
        script_drafts(sampler, responses, 0.9, seed)
        assert _shortest_lengths(sampler, requests, sampling) == sorted(map(len, responses))[:18]
        assert not sampler.busy


@pytest.mark.parametrize(
    ("name", "billions", "rate"),
    [("granite-3.3-2b", 2.53, 3e-6), ("Phi-4-mini", 3.84, 3e-6), ("Mistral-7B-v0.3", 7.25, 1e-6)],
)
def test_a_larger_model_gets_a_lower_rate(tmp_path, name, billions, rate):
    assert round(ModelConfig.from_dict(PUBLISHED[name]).matrix_weights / 1e9, 2) == billions
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    config = TrainConfig(model=str(tmp_path), recipe="bf16", device="cpu")
    assert resolved(config, weights=False).lr == rate
    assert PrepareConfig(model=str(tmp_path), device="cpu").chosen(weights=False).lr == rate
    assert resolved(dataclasses.replace(config, lora_rank=8), weights=False).lr == pytest.approx(10 * rate)
