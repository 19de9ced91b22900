"""A resume notices what changed or broke, and survives what a cluster does to a job."""

import datetime
import json
import os
import shutil
import stat

import pytest

from fp4rl.errors import UsageError
from fp4rl.runs import RunFolder
from tests.support.commands import status, write_rows
from tests.support.runs import stored

TINY = (
    "--max-new-tokens",
    4,
    "--device",
    "cpu",
    "--prompts-per-step",
    2,
    "--group-size",
    2,
    "--no-reward-process",
)


def test_a_changed_column_is_named(make, tmp_path):
    def trainer(weight, **settings):
        data = write_rows(tmp_path / "data.jsonl", [{"prompt": "a", "weight": weight, "note": "same"}])
        return make(data=str(data), reward="tests.support.unruly_rewards:weighted", **settings)

    trainer(1).train()
    assert trainer(1, resume=True).progress.step == 2
    with pytest.raises(UsageError, match="differs in the columns weight, which"):
        trainer(-1, resume=True)


def test_each_damaged_file_is_named_with_the_checkpoint_that_is_whole(make):
    (trainer := make(save_every=1)).train()
    earlier, last = trainer.folder.checkpoints()
    for path in last.iterdir():
        intact, middle = path.read_bytes(), path.stat().st_size // 2
        for damaged in (
            b"",
            intact[:middle] + bytes(64) + intact[middle + 64 :],
            intact.replace(b": 2,", b": 3,"),
        ):
            path.write_bytes(damaged)
            if damaged != intact:
                with pytest.raises(UsageError, match=f"{path} is missing or damaged.*resume from {earlier}"):
                    make(save_every=1, resume=True)
        path.write_bytes(intact)
    for folder in (earlier, last):
        (folder / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match="no earlier checkpoint is whole"):
        make(save_every=1, resume=True)


def test_a_short_log_gets_no_rows_on_half_a_line(make):
    (trainer := make()).train()
    log = trainer.folder.path / "metrics.jsonl"
    os.truncate(log, log.stat().st_size - 9)
    (resumed := make(resume=True, steps=3)).train()
    assert [row["step"] for row in trainer.folder.rows(log.name)] == [1, 3]
    assert any("metrics.jsonl is shorter" in message for message in resumed.messages)


def test_the_templates_date_is_the_runs_first(make, tiny_model, tmp_path, monkeypatch):
    dated = shutil.copytree(tiny_model, tmp_path / "dated")
    template = (
        "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %} {{ messages[0].content }}"
    )
    (dated / "chat_template.jinja").write_text(template)

    def on(day, out, **settings):
        clock = type("Clock", (datetime.datetime,), {"now": lambda: datetime.datetime(2031, 5, day)})
        monkeypatch.setattr("fp4rl.train.inputs.datetime", clock)
        (trainer := make(out, model=str(dated), **settings)).train()
        return trainer

    whole, _, resumed = on(1, "whole"), on(1, "parts", steps=1), on(2, "parts", resume=True)
    assert stored(resumed.folder) == stored(whole.folder) and "01 May 2031" in " ".join(resumed.describe())


def test_one_command_starts_and_resumes_a_job_that_has_moved(tiny_model, tmp_path, monkeypatch):
    (before := tmp_path / "before").mkdir()
    write_rows(before / "sums.jsonl", [{"prompt": "What is 1 + 2?"}])
    (before / "mine.py").write_text("def reward(completions): return list(range(len(completions)))")
    monkeypatch.chdir(before)
    job = (
        "--model",
        tiny_model,
        "--data",
        "sums.jsonl",
        "--eval-data",
        "sums.jsonl",
        "--reward",
        "mine.py:reward",
    )
    command = ("train", *job, *TINY, "--out", "runs/a", "--resume-if-exists", "--steps")
    assert status(*command, 1) == status(*command, 1) == 0
    monkeypatch.chdir(after := before.rename(tmp_path / "after"))
    assert status(*command, 2) == 0
    monkeypatch.chdir(tmp_path)
    run = RunFolder(after.rename(tmp_path / "last") / "runs/a")
    assert status("train", "--out", run.path, "--resume", "--steps", 3) == 0
    assert [(row["step"], row["reward/sums.jsonl"]) for row in run.rows("metrics.jsonl")] == [
        (1, 0),
        (2, 0),
        (3, 0),
    ]


def test_a_run_from_before_these_records_reads_its_moved_data_as_it_did(make, tmp_path):
    rows = [{"prompt": "Guess.", "secret": secret, "system": "Be kind."} for secret in (3, 5)]
    (tmp_path / "old").mkdir()
    data = write_rows(tmp_path / "old" / "data.jsonl", rows)
    make("old/run", data=str(data), other_columns=False).train()
    path = tmp_path / "old/run/config.json"
    newer = ("other_columns", "column_fingerprints", "started", "folder")
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in newer} | {"out": "run"})
    )
    assert len(make("old/run", data=str(data), resume=True).inputs.prompts) == 1
    assert (
        status(
            "train", "--out", (tmp_path / "old").rename(tmp_path / "new") / "run", "--resume", "--steps", 3
        )
        == 0
    )


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_follow_the_umask(make, tmp_path, umask):
    before = os.umask(umask)
    try:
        make(steps=1).train()
        assert (
            status("export", tmp_path / "run", "--out", tmp_path / "export", "--prompts", 2, *TINY[:4]) == 0
        )
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()}
    assert "model.safetensors" in modes and modes == dict.fromkeys(modes, 0o666 & ~umask)
