"""A folder or a pattern as one source: which files it names, and their rows as if they were one file."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.data.columns import Columns
from fp4rl.tasks.data.files import SUFFIXES, file_rows

RowNumber = int | str
"""Counted from 1. Among several files it is a text, such as "3 of b.jsonl"."""
SourceRow = tuple[RowNumber, dict[str, Any]]

# What file managers, Spark, Dask and authors leave beside data.
_NO_SHARD = re.compile(
    r"(?i)\..*|_success|_(?:common_)?metadata|thumbs\.db|desktop\.ini|(?:readme|licen[sc]e)(?:\.md|\.txt)?"
)
_PACKED = (".gz", ".zst", ".bz2", ".xz", ".zip")
_HELD_OUT_WORDS = {"test", "val", "valid", "validation", "dev", "eval"}
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)\b.*")


def is_pattern(source: str) -> bool:
    """A file or a folder whose own name has such characters is itself."""
    return any(mark in source for mark in "*?[") and not os.path.lexists(Path(source).expanduser())


def is_sharded(source: str) -> bool:
    return is_pattern(source) or Path(source).expanduser().is_dir()


def matches(source: str) -> list[Path]:
    """What a folder holds or a pattern matches, in the order of the names, and unchecked."""
    path = Path(source).expanduser()
    found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    entries = [entry for entry in found if not _NO_SHARD.fullmatch(entry.name)]
    # `**` also matches the folders that it reaches into.
    return sorted(set(entries) - {entry.parent for entry in entries})


def shards_of(source: str) -> dict[str, Path]:
    """By their names within the folder that they share."""
    paths = matches(source)
    if not paths:
        fault = "no file matches that pattern" if is_pattern(source) else "that folder holds no data file"
        raise UsageError(f"data is {source!r}, but {fault}. Check the path.")
    shared = os.path.commonpath([path.parent for path in paths])
    shards = {str(path.relative_to(shared)): path for path in paths}
    _require_one_format(source, shards)
    _require_one_split(source, list(shards))
    if not is_pattern(source) and (some := missing_shards(paths)):
        raise UsageError(
            f"data is {source!r}, but that holds {some}. Fetch the others, or name these by a pattern in quotes."
        )
    require_distinct_files([(source, path) for path in paths])
    return shards


def _require_one_format(source: str, shards: dict[str, Path]) -> None:
    remedy = "Move it away, or name the shards by a pattern in quotes, such as 'FOLDER/*.parquet'."
    first = next(iter(shards))
    for name, path in shards.items():
        if path.is_dir():
            raise UsageError(
                f"data is {source!r}, but {name} there is a folder. Name that, or the shards by a pattern in quotes, "
                "such as 'FOLDER/**/train-*.parquet'."
            )
        if not path.is_file() or path.suffix.lower() not in SUFFIXES:
            raise UsageError(
                f"data is {source!r}, but {name} there is no data file, whose name ends in one of: "
                f"{', '.join(SUFFIXES)}. {'Unpack it.' if path.suffix in _PACKED else remedy}"
            )
        if path.suffix.lower() != shards[first].suffix.lower():
            raise UsageError(
                f"data is {source!r}, but {first} and {name} there differ in format, so one is no shard. {remedy}"
            )


def _require_one_split(source: str, names: Sequence[str]) -> None:
    """A data set from the hub keeps the shards of all its splits in one folder."""
    splits = [_HELD_OUT_WORDS.intersection(re.findall("[a-z]+", name.lower())) for name in names]
    for name, split in zip(names, splits, strict=True):
        if split != splits[0]:
            raise UsageError(
                f"data is {source!r}, but {names[0]} and {name} there are named for different splits. Choose one by "
                "a pattern in quotes, such as 'FOLDER/train-*'. To use both, give each as an argument of its own."
            )


def missing_shards(paths: Sequence[Path]) -> str | None:
    """Names such as train-00001-of-00004 show a download that broke off."""
    series: dict[tuple[str, int], set[str]] = {}
    for found in filter(None, (_NUMBERED.fullmatch(path.name) for path in paths)):
        series.setdefault((found[1], int(found[3])), set()).add(found[2])
    for (stem, total), numbers in series.items():
        if len(numbers) < total:
            return f"{len(numbers)} of the {total} shards named {stem}N-of-{total}"
    return None


def require_distinct_files(files: Sequence[tuple[str, Path]]) -> None:
    """Each comes with the source that names it."""
    seen: dict[Path, tuple[str, Path]] = {}
    for source, path in files:
        if (real := path.resolve()) in seen:
            first_source, first_path = seen[real]
            raise UsageError(
                f"data names one file twice: as {first_path} in {first_source!r}, and as {path} in {source!r}. "
                "Name it once."
            )
        seen[real] = (source, path)


def _as_it_is_found(column: str, columns: Columns) -> str:
    """Prompts and labels are found in any letter case. Reward functions get the others by their exact names."""
    is_known = columns.is_prompt(column) or column.lower() in map(str.lower, columns.label_names)
    return column.lower() if is_known else column


def shard_rows(source: str, columns: Columns) -> Iterator[SourceRow]:
    """Some rows may lack a column, as in one file. But a column that fills one shard must be in all."""
    filled: dict[str, str] = {}
    """The columns that all rows of some shard have, each with the first such shard."""
    present: dict[str, set[str]] = {}
    for name, path in shards_of(source).items():
        layouts = set()
        for number, row in file_rows(path, columns):
            layouts.add(tuple(row))
            yield f"{number} of {name}", row
        if not layouts:
            raise UsageError(f"data is {source!r}, but its shard {name} is empty. Restore it, or remove it.")
        names = [{_as_it_is_found(column, columns) for column in layout} for layout in layouts]
        present[name] = set.union(*names)
        for column in sorted(set.intersection(*names)):
            filled.setdefault(column, name)
    for name, own in present.items():
        for column, other in filled.items():
            if column not in own:
                raise UsageError(
                    f"data is {source!r}, but its shard {name} lacks the column {column!r}, which {other} has. "
                    "Give files with other columns as arguments of their own."
                )
