"""Whatever a reward function does, the run goes on or is saved."""

import os
import signal
import sys
import time
import types
from pathlib import Path

import pytest

from fp4rl.errors import UsageError
from fp4rl.runs import RunFolder
from fp4rl.tasks import RewardError
from tests.support.commands import results, status, write_rows
from tests.support.processes import is_running
from tests.support.runs import REWARDS, stored

UNRULY = "tests.support.unruly_rewards"
SMALL = ("--max-new-tokens", 4, "--device", "cpu")
TINY_RUN = (*SMALL, "--steps", 1, "--prompts-per-step", 2, "--group-size", 2)


@pytest.mark.parametrize(
    ("name", "cause", "in_own_process"),
    [
        ("backtracks", "within 1 seconds", True),
        ("swallows", "within 1 seconds", True),
        ("vanishes", "exited with status 0", True),
        ("crashes", "was ended by", True),
        ("exits", "SystemExit", True),
        ("exits", "SystemExit", False),
        ("cancelled", "CancelledError", False),
        ("fails_lazily", "IndexError", False),
        ("enormous", "for completion 0", False),
        ("by_index", "a dict, but it must return a list", False),
    ],
)
def test_a_failure_is_named_and_the_run_is_saved(make, tmp_path, monkeypatch, name, cause, in_own_process):
    monkeypatch.setenv("CHILD_FILE", str(tmp_path / "child"))
    trainer = make(reward=f"{UNRULY}:{name}", reward_timeout=1, reward_process=in_own_process)
    with pytest.raises(RewardError, match=f"{name}.*{cause}.*--resume to continue after step 1"):
        trainer.train()
    assert trainer.folder.checkpoints() == [trainer.folder.checkpoint(1)]
    if name == "swallows":
        time.sleep(0.1)
        assert not is_running((tmp_path / "child").read_text())


@pytest.mark.parametrize("in_own_process", [True, False])
def test_changing_folder_and_logging_odd_things_do_no_harm(make, in_own_process):
    before, trainer = Path.cwd(), make(reward=f"{UNRULY}:wanders", reward_process=in_own_process)
    trainer.train()
    assert Path.cwd() == before and stored(trainer.folder)[1][-1]["extras"] == {"odd": {"(1, 2)": "{3}"}}


def test_one_process_keeps_a_functions_state_and_ends_with_the_run(make):
    rows = make(reward=f"{UNRULY}:remembers", reward_process=True).train()
    assert [(row["reward_calls"], row["reward_loops"]) for row in rows] == [(1, 1), (2, 1)]
    assert rows[0]["reward_process"] != os.getpid() and not is_running(int(rows[0]["reward_process"]))


def test_a_function_that_exists_only_in_this_process_runs_here(make, monkeypatch):
    module = types.ModuleType("made_in_memory")
    module.reward = lambda completions: [os.getpid()] * len(completions)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    trainer = make(reward="made_in_memory:reward", reward_process=True, steps=1)
    assert trainer.train()[0]["reward"] == os.getpid() and "runs in this process" in trainer.messages[0]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_during_a_slow_reward_saves_the_step_before(make, monkeypatch, number):
    monkeypatch.setenv("STOP_SIGNAL", str(int(number)))
    # The tests may run under nohup.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    trainer = make(reward=f"{UNRULY}:dawdles", reward_process=True, reward_timeout=60)
    try:
        assert len(trainer.train()) == 1 and trainer.stop_signal == number
    finally:
        signal.signal(signal.SIGHUP, before)
    (resumed := make(resume=True, allow_changes=True)).train()
    (whole := make("whole")).train()
    assert stored(resumed.folder) == stored(whole.folder)


def test_a_failure_in_an_evaluation_keeps_the_step_that_it_follows(make):
    trainer = make(
        reward=f"{UNRULY}:fails_in_evaluation", eval_data=("arithmetic:0-9:test",), eval_every=2, steps=3
    )
    with pytest.raises(RewardError, match="after step 2"):
        trainer.train()
    assert trainer.folder.checkpoints() == [trainer.folder.checkpoint(2)]
    assert len(list(trainer.folder.rows("metrics.jsonl"))) == 2


def test_verls_signature_gets_a_mapping_as_it_stands(make, tmp_path):
    row = {
        "prompt": "What is 4 + 6?",
        "reward_model": {"ground_truth": {"target": 10}},
        "extra_info": {"bonus": 0.5},
    }
    data = write_rows(tmp_path / "countdown.jsonl", [row])
    (first,) = make(data=str(data), reward=f"{UNRULY}:compute_score", steps=1, reward_process=True).train()
    assert first["reward"] == 10.5 and first["reward_length"] > 0


@pytest.mark.parametrize(
    ("signature", "named"),
    [
        ("completion, label", "completion .*Did you mean 'completions'"),
        ("completions, /", "completions"),
        ("solution_str, x", "x"),
    ],
)
def test_a_signature_that_cannot_be_filled_is_refused_at_once(make, tmp_path, signature, named):
    (tmp_path / "mine.py").write_text(f"def reward({signature}): return []")
    with pytest.raises(UsageError, match=f"its parameter {named}"):
        make(reward=f"{tmp_path}/mine.py:reward")
    assert not (tmp_path / "run").exists()


def test_rewards_add_up_and_judge_every_evaluation(tiny_model, tmp_path, capsys):
    sets = [write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name}]) for name in ("first", "second")]
    flags = [
        "--reward",
        f"{UNRULY}:remembers",
        "--eval-data",
        sets[0],
        f"--reward={UNRULY}:two",
        "--eval-data",
        sets[1],
    ]
    run = tmp_path / "run"
    assert (
        status(
            "train",
            "--model",
            tiny_model,
            "--data",
            sets[0],
            "--out",
            run,
            "--instruction",
            "BE BRIEF",
            *flags,
            *TINY_RUN,
        )
        # Its rewards are all equal.
        == 1
    )
    (row,) = RunFolder(run).rows("metrics.jsonl")
    assert (row["reward"], row["rewards/remembers"], row["rewards/two"]) == (3, 1, 2)
    assert {
        row[f"{kind}/{name}.jsonl"]
        for kind in ("start_reward", "reward", "accuracy")
        for name in ("first", "second")
    } == {3}
    capsys.readouterr()
    trusted = ("--model", run / "model", "--trust-run-code")
    found = results(tmp_path, "eval", *trusted, "--data", sets[0], "--data", sets[1], *SMALL)
    assert {name: one["reward"] for name, one in found["sets"].items()} == {
        "first.jsonl": 3,
        "second.jsonl": 3,
    }
    assert "First prompt: 'first\\n\\nBE BRIEF" in capsys.readouterr().out
    sums = ("--data", "arithmetic:0-9:test", "--instruction", "", *SMALL)
    assert "reward" not in results(tmp_path, "eval", "--model", run, "--reward", "math", *sums)["mean"]
    assert "BE BRIEF" not in capsys.readouterr().out
    assert results(tmp_path, "eval", "--model", tiny_model, "--reward", f"{REWARDS}:constant", *sums)["mean"][
        "reward"
    ] == pytest.approx(0.1)
