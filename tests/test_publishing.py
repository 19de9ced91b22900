"""Output folders are whole, have one writer, and cost nothing that a user put there."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fp4rl.errors import UsageError
from fp4rl.preparation.work import work_path
from fp4rl.publishing import discard, published_place, publishing, require_unused
from fp4rl.runs import RunFolder
from fp4rl.runs.atomic import write_atomically
from tests.support.commands import status

SMALL = ("--data", "arithmetic:0-9", "--device", "cpu")


def listing(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def publish(folder, text, **options):
    with publishing(folder, **options) as scratch:
        assert published_place(scratch / "base") == folder.resolve() / "base"
        for name in ("config.json", "model.safetensors"):
            (scratch / name).write_text(text)


def commands(model):
    few = ("--max-new-tokens", 2)
    return {
        "warmstart": ("warmstart", "--model", model, "--steps", 1, "--batch-size", 2, *SMALL),
        "prepare": ("prepare", "--model", model, "--distill-steps", 0, "--problems", 4, *few, *SMALL),
        "export": ("export", model, "--prompts", 2, *few, *SMALL),
    }


def test_a_folder_that_exists_is_filled_and_its_parent_is_left_alone(tmp_path, monkeypatch):
    (volume := tmp_path / "volume/lost+found").mkdir(parents=True)
    monkeypatch.chdir(volume.parent)
    before = tmp_path.stat().st_mtime_ns
    publish(Path(), "new")
    assert {path.name for path in Path().iterdir()} == {"lost+found", "config.json", "model.safetensors"}
    assert tmp_path.stat().st_mtime_ns == before


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_writer_is_refused_and_a_failure_leaves_nothing(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    with pytest.raises(KeyError), publishing(out) as scratch:
        (scratch / "config.json").write_text("first")
        with pytest.raises(UsageError, match="another process is writing"):
            publish(out, "second")
        assert (scratch / "config.json").read_text() == "first"
        raise KeyError
    assert list(tmp_path.rglob("*")) == ([out] if exists else [])


def test_of_many_writers_one_wins_whole(tmp_path):
    def attempt(out, number):
        try:
            publish(out, str(number))
        except UsageError:
            return None
        return str(number)

    with ThreadPoolExecutor(4) as pool:
        for out in (tmp_path / str(index) for index in range(10)):
            (winner,) = filter(None, pool.map(attempt, [out] * 4, range(4)))
            assert listing(out) == {"config.json": winner, "model.safetensors": winner}


def test_a_result_is_kept_if_its_place_was_taken_meanwhile(tmp_path):
    with (
        pytest.raises(UsageError, match="The result is in") as error,
        publishing(tmp_path / "out") as scratch,
    ):
        (scratch / "config.json").write_text("ours")
        (tmp_path / "out").write_text("theirs")
    kept = Path(str(error.value).rpartition(" ")[2].removesuffix("."))
    assert listing(tmp_path) == {"out": "theirs", f"{kept.name}/config.json": "ours"}


def test_only_our_files_are_replaced_or_deleted(tmp_path):
    run = RunFolder(tmp_path)
    theirs = ["model/README.md", "model/model-old.safetensors", "model.partial/a", "notes.json.partial"]
    theirs += ["checkpoints/step-000001/README.md", "checkpoints/mine.partial/a"]
    for folder in (run.model, run.checkpoint(1), run.checkpoint(2)):
        publish(folder, "old")
    (run.model / "model-00001-of-00002.safetensors").write_text("old")
    for name in theirs:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    publish(run.model, "new", replace=True)
    assert "old" not in listing(run.model).values()
    discard(run.model)
    run.discard_checkpoints()
    write_atomically(tmp_path / "notes.json", "mine")
    assert listing(tmp_path) == dict.fromkeys([*theirs, "notes.json"], "mine")


def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    (tmp_path / "volume").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    monkeypatch.setattr(os, "access", lambda path, _: path != tmp_path)
    require_unused(tmp_path / "volume")
    assert work_path(tmp_path / "volume").parent == tmp_path / "volume"
    for name in ("new", "dangling"):
        with pytest.raises(UsageError, match="not a folder that can be written to"):
            require_unused(tmp_path / name)


@pytest.mark.parametrize("command", ["warmstart", "prepare", "export"])
def test_a_command_leaves_the_folders_beside_its_own(tiny_model, tmp_path, command):
    for name in ("out.partial", "out.unfinished"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    before = listing(tmp_path)
    assert status(*commands(tiny_model)[command], "--out", tmp_path / "out") == 0
    assert (tmp_path / "out/model.safetensors").exists() and not list(tmp_path.rglob(".*fp4rl*"))
    assert {name: (tmp_path / name).read_text() for name in before} == before


@pytest.mark.slow
@pytest.mark.parametrize("command", ["warmstart", "prepare", "export"])
def test_a_command_writes_to_a_mount_point(tiny_model, tmp_path, command):
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        assert status(*commands(tiny_model)[command], "--out", tmp_path) == 0
        assert (tmp_path / "model.safetensors").exists() and not list(tmp_path.glob(".*fp4rl*"))
    finally:
        subprocess.run(["umount", tmp_path], check=True)
