"""Folders, patterns and several sources as data."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from fp4rl.diagnostics.cards import data_name
from fp4rl.errors import UsageError
from fp4rl.tasks import load_data
from fp4rl.tasks.data.fingerprints import data_fingerprint, set_names
from fp4rl.tasks.data.sources import absolute_source
from tests.support.commands import results, status, write_rows

ROWS = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(9)]


def write_table(path, rows):
    lines = ["prompt,answer", *(f"{row['prompt']},{row['answer']}" for row in rows), "Total,45"]
    path.write_text("\r\n".join(lines), encoding="utf-8-sig")


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def sharded(folder, suffix="jsonl", write=write_rows):
    folder.mkdir()
    for index in (2, 0, 1):
        write(folder / f"train-{index:05d}-of-00003.{suffix}", ROWS[3 * index : 3 * index + 3])
    return folder


@pytest.mark.parametrize(
    ("suffix", "write"), [("jsonl", write_rows), ("csv", write_table), ("parquet", write_parquet)]
)
def test_shards_read_as_the_file_that_they_were_cut_from(tmp_path, suffix, write):
    wanted = data_fingerprint(load_data(write_rows(tmp_path / "whole.jsonl", ROWS)).problems)
    folder = sharded(tmp_path / "shards", suffix, write)
    files = sorted(map(str, folder.iterdir()))
    for name in (".DS_Store", "_SUCCESS", "_metadata", "README.md", f"._train-00000-of-00003.{suffix}"):
        (folder / name).write_bytes(b"\xff")
    for source in (str(folder), f"{folder}/*", f"{folder}/**", f"{tmp_path}/**/train-*.{suffix}", files):
        assert data_fingerprint(load_data(source).problems) == wanted


def test_brackets_in_a_real_name_are_no_pattern(tmp_path, monkeypatch):
    folder = sharded(tmp_path / "data [v2]")
    monkeypatch.chdir(folder)
    pattern = absolute_source("*.jsonl")
    monkeypatch.chdir(tmp_path)
    assert len(load_data(str(folder)).problems) == len(load_data(pattern).problems) == 9


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("z.jsonl", "\n", "its shard z.jsonl is empty"),
        ("z.jsonl", '{"prompt": "a", "answer": 1}\n{"prompt": "b', r"z.jsonl, row 2, is not valid JSON"),
        ("z.jsonl", '{"prompt": "a", "label": 1}', "lacks the column 'label', which z.jsonl has"),
        (
            "z.jsonl",
            '{"prompt": "a", "answer": 1, "system": "b"}',
            "lacks the column 'system', which z.jsonl",
        ),
        ("z.jsonl", '{"text": "a"}', "row 1 of z.jsonl: .*prompt"),
        ("notes.txt", "a", "notes.txt there is no data file"),
        ("z.jsonl.gz", "a", "Unpack it"),
        ("dataset_info.json", "{}", "dataset_info.json and train-00000.* differ in format"),
        ("test-00000-of-00001.jsonl", json.dumps(ROWS[0]), "named for different splits"),
        ("more-00000-of-00002.jsonl", json.dumps(ROWS[0]), "holds 1 of the 2 shards named more-"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, name, text, message):
    (sharded(tmp_path / "shards") / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_data(str(tmp_path / "shards"))


def test_a_pattern_tells_of_shards_that_it_misses(tmp_path):
    folder = sharded(tmp_path / "shards")
    assert load_data(f"{folder}/train-*").notices == []
    (folder / "train-00001-of-00003.jsonl").unlink()
    assert "only 2 of the 3 shards" in load_data(f"{folder}/train-*").notices[0]


def test_a_pattern_is_named_with_its_folder():
    names = set_names(["/data/math/*.jsonl", "/data/code/**/*.parquet", "/data/sums.csv"])
    assert list(names.values()) == ["math/*.jsonl", "code/**/*.parquet", "sums.csv"]
    assert list(map(data_name, names)) == ["`math`", "`code`", "`sums.csv`"]


def test_a_column_that_only_some_rows_have_or_a_headers_case_is_no_fault(tmp_path):
    folder = sharded(tmp_path / "shards")
    write_rows(
        folder / "z.jsonl", [{"Prompt": "a", "ANSWER": 1, "system": "b"}, {"prompt": "c", "answer": 1}]
    )
    assert len(load_data(str(folder)).problems) == 11


def test_sources_that_name_nothing_or_one_file_twice_are_refused(tmp_path):
    folder = sharded(tmp_path / "shards")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link.jsonl").symlink_to(next(folder.iterdir()))
    for source, message in (
        (f"{folder}/*.parquet", "no file matches that pattern"),
        (f"{tmp_path}/empty", "holds no data file"),
        ([str(folder), f"{tmp_path}/link.jsonl"], "names one file twice"),
        (f"{tmp_path}/**/*.jsonl", "names one file twice"),
        (["arithmetic", "arithmetic"], "name each source once"),
    ):
        with pytest.raises(UsageError, match=message):
            load_data(source)


def test_a_prompt_belongs_to_its_first_source_and_rows_are_named_with_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sharded(tmp_path / "shards")
    write_rows(tmp_path / "more.jsonl", [{"prompt": "New?", "answer": "1"}, ROWS[4] | {"answer": "0"}])
    assert load_data(["shards", "more.jsonl"]).source_sizes == (9, 1)
    found = results(tmp_path, "data", "shards", "more.jsonl")
    assert (found["rows"], found["problems"], found["duplicates"]) == (11, 10, 1)
    assert found["conflicts"] == [{"5": "2 of train-00001-of-00003.jsonl in shards", "0": "2 in more.jsonl"}]


def test_eval_and_prepare_take_shards_and_never_write_over_one(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shard = next(sharded(tmp_path / "shards").iterdir())
    flags = ("--model", tiny_model, "--data", "shards", "arithmetic:0-1", "--device", "cpu")
    sets = results(tmp_path, "eval", *flags, "--max-new-tokens", 2)["sets"]
    assert list(sets) == ["shards", "arithmetic:0-1"] and sets["shards"]["problems"] == 9
    assert results(tmp_path, "prepare", *flags, "--dry-run")["settings"]["data"] == list(sets)
    before = shard.read_bytes()
    assert status("data", "shards", "--json", shard) == 2 and shard.read_bytes() == before
