"""Rows of a data file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError

Row = tuple[int, dict[str, Any]]
"""A row's number, counted from 1, and its columns."""


def _json_object(line: bytes, where: str) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{where}, is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{where}, is not valid JSON: {error}. Each line must be one whole object."
        ) from None
    if not isinstance(row, dict):
        raise UsageError(f"{where}, is not a JSON object. Each line must be one, with a prompt and a label.")
    return row


def _jsonl_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                yield number, _json_object(line, f"{path}, row {number}")


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(4096)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a whole parquet file: {error}") from None


_READERS = {".jsonl": _jsonl_rows, ".ndjson": _jsonl_rows, ".parquet": _parquet_rows}


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise UsageError(
            f"data is {str(path)!r}, but there is no such file. Give a data file, or 'arithmetic'."
        )
    if path.suffix.lower() not in _READERS:
        raise UsageError(f"data is {str(path)!r}, but its name must end in one of: {', '.join(_READERS)}.")
    try:
        yield from _READERS[path.suffix.lower()](path)
    except OSError as error:
        raise UsageError(f"data is {str(path)!r}, but that cannot be read: {error.strerror}.") from None
