import dataclasses
import json
import re
import subprocess
import sys

import pytest
import torch

from fp4rl.cli.terminal import say
from fp4rl.cli.train import Options
from fp4rl.recipes.builtin import BUILTIN_RECIPES
from fp4rl.runs import RunFolder
from tests.support.commands import status

SMALL = [
    # So few responses to real problems could all be wrong, which fails a run.
    "--reward",
    "tests.support.rewards:varied",
    "--no-reward-process",
    "--steps",
    "1",
    "--prompts-per-step",
    "2",
    "--group-size",
    "2",
    "--max-new-tokens",
    "3",
    "--device",
    "cpu",
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent.jsonl"], "no such file"),
        (["--data", "empty.jsonl"], "is empty"),
        (["--model", "/absent/model"], "no such folder"),
        (["--recipe", "nvfp5"], "Did you mean 'nvfp4'"),
        (["--sampler-recipe", "int4"], "sampler_recipe is 'int4'"),
        (["--recipe", "nvfp4-block"], "Add --no-exact"),
        (["--temperature", "0"], "temperature is 0.0"),
        (["--top-p", "0.75", "--no-exact"], "top_p is 0.75, but must be 1 with --no-exact"),
        (["--top-k", "1"], "top_k is 1"),
        (["--group-size", "1"], "group_size is 1"),
        (["--lr", "nan"], "lr is nan"),
        (["--max-new-tokens", "5000"], "4096 positions"),
        (["--max-prompt-tokens", "2"], "too long"),
        (["--backend", "blackwell", "--no-exact"], "B200"),
        (["--routing-replay"], "no experts"),
        (["--reward", "absent:f"], "ModuleNotFoundError"),
        (["--resume"], "holds no run"),
        (["--config", "absent.yaml"], "cannot be read"),
        (["--config", "misspelt.yaml"], "Did you mean 'steps'"),
        (["--stpes", "3"], "--stpes"),
        (["--correction", "magic"], "magic"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_exits_with_2_and_writes_nothing(
    tiny_model, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "misspelt.yaml").write_text("stepz: 3")
    assert (
        status("train", "--model", tiny_model, "--data", "arithmetic", "--out", "run", *SMALL, *arguments)
        == 2
    )
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_help_lists_each_flag_once_in_a_group_and_a_newcomers_first(capsys):
    assert status("train", "--steps", 3, "--help") == 0
    _, *parts = re.split(r"(?m)^\W+([a-z-]+) options\W*$", capsys.readouterr().out)
    groups = {
        title: re.findall(r"(?m)^. --([\w-]+)", box)
        for title, box in zip(parts[::2], parts[1::2], strict=True)
    }
    flags = [flag.replace("-", "_") for group in groups.values() for flag in group]
    assert sorted(flags) == sorted(field.name for field in dataclasses.fields(Options))
    assert {"model", "data", "out"} <= set(flags[:5]) and "other" not in groups
    assert max(map(len, groups.values())) < 16


def test_a_config_file_its_own_recipe_flags_and_resuming(tiny_model, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(
        f"model: {tiny_model}\ndata: arithmetic\nlr: 1e-6\nsteps: 7\ngroup-size: 1\n"
        "recipe: {name: from-a-file, base: nvfp4, bf16_last: 1}\nkv_cache: fp8\n"
    )
    run, start = (
        RunFolder(tmp_path / "run"),
        ["train", "--config", tmp_path / "run.yaml", *SMALL, "--out", tmp_path / "run"],
    )
    assert status(*start) == 0
    config = run.read_config()
    assert (config["lr"], config["steps"], config["recipes"]["from-a-file"]["bf16_last"]) == (1e-6, 1, 1)
    assert "from-a-file, FP8 KV cache" in capsys.readouterr().out
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert status(*start) == 2 and "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before
    # In a new process, so that the recipe can only come from the run's own record.
    subprocess.run(
        [sys.executable, "-m", "fp4rl", "train", "--out", run.path, "--resume", "--steps", "2"], check=True
    )
    assert [(row["step"], row["gap_max_abs"]) for row in run.rows("metrics.jsonl")] == [(1, 0), (2, 0)]


def test_warm_starting_experts_then_training_them_with_replay(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = [
        {"question": f"How many is {n} and {n}?", "answer": f"It is <<{n}+{n}>>{2 * n}.\n#### {2 * n}"}
        for n in range(9)
    ]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fresh, again, shared = (
        tmp_path / "fresh",
        tmp_path / "again",
        ["--steps", "3", "--batch-size", "4", "--device", "cpu"],
    )
    assert (
        status(
            "warmstart",
            "--data",
            tmp_path / "d.jsonl",
            "--out",
            fresh,
            "--layers",
            "1",
            "--width",
            "64",
            "--experts",
            "4",
            *shared,
        )
        == 0
    )
    assert (
        status(
            "warmstart",
            "--model",
            fresh,
            "--data",
            fresh / "problems.jsonl",
            "--out",
            again,
            "--recipe",
            "fp8",
            *shared,
        )
        == 0
    )
    assert status("warmstart", "--data", "arithmetic", "--out", again, *shared) == 2
    tokenizer = AutoTokenizer.from_pretrained(again)
    assert tokenizer.decode(tokenizer("Ünseen 12")["input_ids"]) == "Ünseen 12"
    assert AutoModelForCausalLM.from_pretrained(again).config.model_type == "qwen3_moe"
    options = [
        "--model",
        again,
        "--data",
        again / "problems.jsonl",
        "--out",
        tmp_path / "run",
        "--no-exact",
        "--routing-replay",
    ]
    assert status("train", *options, *SMALL) == 0
    assert next(RunFolder(tmp_path / "run").rows("metrics.jsonl"))["routing_flip_rate_by_layer"] == [0]


def test_recipes_and_doctor(tmp_path, capsys, device, monkeypatch):
    assert status("recipes") == status("recipes", "nvfp4-block", "--json", tmp_path / "r.json") == 0
    assert "Hadamard" in capsys.readouterr().out
    assert json.loads((tmp_path / "r.json").read_text())["nvfp4-block"]["weight"]["block"] == "16x16"
    assert (
        status("recipes", "int4")
        == status("recipes", "--json", tmp_path / "absent" / "r.json")
        == status("trian")
        == 2
    )
    names = (
        [recipe.name for recipe in BUILTIN_RECIPES]
        if device.type == "cpu"
        else ["nvfp4-hopper-fast", "nvfp4-hopper-kv4"]
    )
    monkeypatch.setattr("fp4rl.cli.doctor.recipe_names", lambda: names)
    assert status("doctor", "--device", device, "--json", tmp_path / "d.json") == 0
    assert [row["recipe"] for row in json.loads((tmp_path / "d.json").read_text())["recipes"]] == names
    monkeypatch.setattr("fp4rl.diagnostics.doctor.product_error", lambda *_: 0.5)
    assert status("doctor", "--device", device) == 1


def test_running_out_of_gpu_memory_says_what_to_change(monkeypatch, capsys):
    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fp4rl.cli.train.Trainer", fail)
    assert status("train") == 1
    assert "--micro-batch-tokens" in capsys.readouterr().err


def test_text_stays_text_in_the_terminal(capsys):
    say("[bold]a[/] \x1b[2J :smile:")
    assert capsys.readouterr().out == "[bold]a[/] \\x1b[2J :smile:\n"


def test_an_unknown_flag_is_echoed_as_text(capsys):
    assert status("data", "--\x1b[2Jgone") == 2
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err and "gone" in printed.err
