"""Rows of a data file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError

Row = tuple[int, dict[str, Any]]
"""A row's number, counted from 1, and its columns."""


def _jsonl_rows(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield number, dict(json.loads(line))
                except (ValueError, TypeError) as error:
                    raise UsageError(f"{path}, row {number}, is not a JSON object: {error}") from None


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    rows = (
        row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096) for row in batch.to_pylist()
    )
    return enumerate(rows, 1)


def read_rows(path: Path) -> Iterator[Row]:
    if not path.is_file():
        raise UsageError(
            f"data is {str(path)!r}, but there is no such file. Give a data file, or 'arithmetic'."
        )
    return _parquet_rows(path) if path.suffix == ".parquet" else _jsonl_rows(path)
