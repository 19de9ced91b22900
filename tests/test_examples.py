"""The examples' own commands and files, with a small model in SmolLM2's place."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from fp4rl.runs import RunFolder
from fp4rl.tasks.tools.signatures import Signature
from tests.support.commands import status

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs the commands that the page gives, with more flags for each of fp4rl's. Returns the run."""
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(name, **flags):
        for line in re.findall(rf"(?m)^\w+ .*examples/{name}/.*", (EXAMPLES / "README.md").read_text()):
            program, *words = shlex.split(line)
            if program == "python":
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
            else:
                # A model this small may get no reward, for which a run that is otherwise whole exits with 1.
                allowed = (0, 1) if words[0] == "train" else (0,)
                assert status(*words, "--device", "cpu", *flags[words[0]]) in allowed
        return RunFolder(f"runs/{name}/run")

    return run


def test_the_travel_example_adds_its_two_rewards(run_example, tiny_model):
    small = ("--steps", 2, "--prompts-per-step", 2, "--max-new-tokens", 3, "--eval-data")
    rows = list(run_example("travel", train=("--model", tiny_model, *small)).rows("metrics.jsonl"))
    assert [row["gap_max_abs"] for row in rows] == [0, 0]
    for row in rows:
        assert 0 < row["reward"] == pytest.approx(row["rewards/right_place"] + 0.5 * row["rewards/one_word"])


def test_the_calculator_example_teaches_the_calls_that_training_then_answers(run_example):
    fresh = ("--model", None, "--layers", 2, "--width", 64, "--steps", 40, "--lr", 3e-3)
    run = run_example(
        "calculator",
        warmstart=fresh,
        train=("--steps", 1, "--prompts-per-step", 4),
        eval=("--max-problems", 2),
    )
    (row,) = run.rows("metrics.jsonl")
    # A model this small calls the tool, but seldom correctly.
    assert (row["gap_max_abs"], row["tool_calls"] > 0, row["inserted_tokens"] > 0) == (0, True, True)
    # The tools are offered in the very words of the demonstrations.
    module = runpy.run_path(str(EXAMPLES / "calculator/task.py"))
    shown = json.loads(Path("runs/calculator/demonstrations.jsonl").read_text().partition("\n")[0])["tools"]
    assert json.dumps(shown[0]["function"]) == json.dumps(
        Signature(module["calculator"], "calculator").schema
    )


def test_the_own_loop_learns_with_a_zero_gap(capsys):
    runpy.run_path(str(EXAMPLES / "own_loop.py"), run_name="__main__")
    steps = re.findall(r"reward (\S+)  gap (\S+)", capsys.readouterr().out)
    rewards = [float(reward) for reward, _ in steps]
    assert {gap for _, gap in steps} == {"0"}
    # The gain depends on the processor's last bits. A mean over ten steps has a standard error under 0.02.
    assert sum(rewards[-10:]) / 10 > sum(rewards[:10]) / 10 + 0.15
