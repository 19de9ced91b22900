"""Commands overwrite nothing that matters, and run no code that only a folder names."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from fp4rl.diagnostics.report import runs_page
from tests.support.commands import results, status, write_rows

STORED = Path(__file__).parents[1] / "fixtures"
SMALL = ("--data", "arithmetic:0-1", "--max-new-tokens", 2, "--device", "cpu")
CODE = "open('ran', 'w').close()\ndef reward(completions): return [0.5] * len(completions)\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED / "run-v1", tmp_path / "run")


def with_settings(run, **settings):
    path = run / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "command",
    [
        "eval --model run --json run/metrics.jsonl",
        "eval --model run --json run/model/../config.json",
        "eval --model run --json run/model/README.md",
        "eval --model run --json link.json",
        "eval --model run --responses run/layers.jsonl",
        "eval --model run --json both.json --responses both.json",
        "eval --model run --config settings.yaml --json settings.yaml",
        "eval --model run --reward mine.py:reward --json mine.py",
        "train --dry-run --model run --eval-data rows.jsonl --json rows.jsonl",
        "profile --model run --trace run/checkpoints/step-000002/progress.json",
        "export run --out empty --json empty/config.json",
        "recipes --json run/model/tokenizer.json",
        "doctor --json study/results/bf16-seed0.json",
        "study plan.yaml --json rows.jsonl",
        "diagnose run --json run/rollouts.jsonl",
    ],
)
def test_no_flag_overwrites_an_input_or_a_file_of_a_run(run, tmp_path, capsys, command):
    shutil.copytree(STORED / "study-v1", "study")
    Path("empty").mkdir()
    Path("link.json").symlink_to(run / "model/config.json")
    write_rows(Path("rows.jsonl"), [{"prompt": "a", "label": "1"}])
    for name, text in {
        "run/model/README.md": "card",
        "mine.py": CODE,
        "settings.yaml": "seed: 1",
        "plan.yaml": "{out: new, base: {model: run, data: rows.jsonl}, arms: {a: {}}}",
    }.items():
        Path(name).write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert status(*command.split()) == 2 and "Choose another" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_report_of_ones_own_may_lie_in_a_run_and_be_written_again(run):
    Path("results").mkdir()
    for name in ("run/recipes.json", "results/a-seed0.json"):
        assert status("recipes", "--json", name) == status("recipes", "--json", name) == 0


@pytest.mark.parametrize(
    ("field", "value"),
    [("reward", ["math", "a b.py:reward"]), ("tools", ["a b.py"]), ("environment", "a b.py:Game")],
)
def test_eval_runs_no_code_that_only_the_run_names(run, capsys, field, value):
    Path("a b.py").write_text(CODE)
    with_settings(run, **{field: value})
    for model in (run, run / "model", run / "checkpoints/step-000002"):
        assert status("eval", "--model", model, *SMALL) == 2
        advice, flags = capsys.readouterr().err.split("name it yourself: ")
        assert "--trust-run-code" in advice
        assert shlex.split(flags) == [f"--{field}", *([value] if field == "environment" else value)]
    if field != "reward":
        assert status("eval", "--model", run, "--reward", "math", *SMALL) == 2
    assert not Path("ran").exists()


def test_code_runs_when_it_is_named_or_trusted_and_only_for_eval(run, tmp_path):
    Path("mine.py").write_text(CODE)
    with_settings(run, reward="mine.py:reward", reward_process=False)
    assert "reward" not in results(tmp_path, "eval", "--model", run, "--reward", "math", *SMALL)["mean"]
    assert status("generate", "--model", run, "--prompt", "1", *SMALL[2:]) == 0
    assert status("export", run, "--out", "exported", "--prompts", 2, *SMALL[2:]) == 0
    assert not Path("ran").exists()
    for flags in (["--trust-run-code"], ["--reward=mine.py:reward"]):
        assert results(tmp_path, "eval", "--model", run, *flags, *SMALL)["mean"]["reward"] == 0.5


def test_a_report_shows_control_codes_as_escapes(run):
    hostile = "a\x1b[2J\u202eb\x00\x9b"
    with_settings(run, system_prompt=hostile)
    turn = [{"role": "user", "content": hostile}]
    sample = {"step": 2, "reward": 1, "rewards": {}, "finished": True, "prompt": turn, "completion": turn}
    write_rows(run / "samples.jsonl", [sample])
    page = runs_page([run])
    assert r"a\x1b[2J\u202eb\x00\x9b" in page and not set(page) & set("\x1b\u202e\x00\x9b")
