import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp4rl.errors import UsageError
from fp4rl.runs import RunFolder
from tests.support.commands import results, status
from tests.support.runs import REWARDS, stored

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.slow)])
def test_each_kill_resumes_to_the_unbroken_result(kills, tiny_model, tmp_path):
    settings = {
        "model": str(tiny_model),
        "data": "arithmetic:0-9",
        "reward": f"{REWARDS}:varied",
        "device": "cpu",
    }
    settings |= {"steps": 6, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 4, "lr": 1e-3}
    settings |= {
        "save_every": 2,
        "keep_checkpoints": 1,
        "save_rollouts": True,
        "recipe": "nvfp4-block",
        "exact": False,
    }
    command = [sys.executable, "-m", "tests.support.kills", json.dumps(settings), tmp_path, str(kills)]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    outcomes, wanted = json.loads(done.stdout), stored(RunFolder(tmp_path / "whole"))
    assert len(outcomes) == kills and sum(outcome["during_a_save"] for outcome in outcomes) >= kills // 6
    assert [outcome for outcome in outcomes if stored(RunFolder(outcome["out"])) != wanted] == []


def test_a_full_disk_is_explained_and_keeps_the_last_checkpoint(make, tmp_path, monkeypatch, capsys):
    trainer = make(keep_checkpoints=1)
    trainer.train()

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("fp4rl.runs.progress.write_json", full)
        assert status("train", "--out", tmp_path / "run", "--resume", "--steps", 3) == 1
    assert "free some space" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    assert status("train", "--out", tmp_path / "run", "--resume") == 0
    assert [row["step"] for row in trainer.folder.rows("metrics.jsonl")] == [1, 2, 3]


def test_resuming_without_a_checkpoint_keeps_the_only_copy_of_the_weights(make, tmp_path):
    make().train()
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = (tmp_path / "run/model/model.safetensors").read_bytes()
    running = make(resume=True).run()
    next(running)
    running.close()
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == before


def test_running_out_of_memory_says_what_to_change(make, tmp_path, monkeypatch, capsys):
    make().train()

    def exhausted(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fp4rl.policy.Policy.forward_backward", exhausted)
    assert status("train", "--out", tmp_path / "run", "--resume", "--steps", 3) == 1
    assert "--micro-batch-tokens" in capsys.readouterr().err


def test_a_second_writer_is_refused_during_the_first_and_after_it(make):
    make().train()
    first, second, third = (make(steps=4, resume=True) for _ in range(3))
    running = first.run()
    next(running)
    with pytest.raises(UsageError, match="another process is writing"):
        second.train()
    list(running)
    with pytest.raises(UsageError, match="another process has advanced"):
        third.train()
    assert [row["step"] for row in first.folder.rows("metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("run-v*")), ids=lambda path: path.name
)
def test_a_run_from_each_format_version_resumes_reports_and_exports(fixture, tmp_path):
    run = RunFolder(shutil.copytree(fixture, tmp_path / "run"))
    before = list(run.rows("metrics.jsonl"))
    assert status("report", run.path, "--out", tmp_path / "page.html") == 0
    assert results(tmp_path, "diagnose", run.path)["responses"] == 16
    assert results(tmp_path, "export", run.path, "--out", tmp_path / "export")["recipe"]["name"] == "nvfp4"
    assert status("train", "--out", run.path, "--resume", "--steps", 3) == 0
    *earlier, last = run.rows("metrics.jsonl")
    assert earlier == before and last["step"] == 3 and last["gap_max_abs"] == 0
    # What the version that wrote the fixture sampled next.
    wanted = json.loads(fixture.with_name(f"next-{fixture.name}.json").read_text())
    assert [row["token_ids"] for row in run.rows("rollouts.jsonl") if row["step"] == 3] == wanted
