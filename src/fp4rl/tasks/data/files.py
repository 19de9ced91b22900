"""Rows of JSON and parquet files, within limits of size and nesting."""

import contextlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from fp4rl.errors import UsageError

Row = tuple[int, dict[str, Any]]
"""A row's number, counted from 1, and its columns."""

MOST_ROW_BYTES = 16 << 20
MOST_JSON_BYTES = 1 << 30
MOST_NESTING = 32

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")


class WrittenNumber(float):
    """A JSON number that remembers its digits, so that a label never goes through a float."""

    digits: str

    @classmethod
    def of(cls, digits: str) -> "WrittenNumber":
        number = cls(digits)
        number.digits = digits
        return number

    def __str__(self) -> str:
        return self.digits


def open_text(path: Path) -> IO[str]:
    """UTF-8, or UTF-16 as spreadsheets save it."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")


def checked_lines(path: Path) -> Iterator[str]:
    number = 0
    with open_text(path) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_BYTES + 1), ""), 1):
                if len(line) > MOST_ROW_BYTES:
                    raise UsageError(
                        f"{path}, row {number}, is over the limit of {MOST_ROW_BYTES >> 20} MiB a row."
                    )
                yield line
        except UnicodeDecodeError as error:
            raise _not_text(path, error, number) from None


def _not_text(path: Path, error: UnicodeDecodeError, rows_read: int = 0) -> UsageError:
    if error.encoding != "utf-8":
        return UsageError(f"{path} is not whole UTF-16 text ({error}). Save the file as UTF-8.")
    row = rows_read + len(error.object[: error.start + 1].splitlines())
    return UsageError(f"{path}, row {row}, is not UTF-8 text. Save the file as UTF-8.")


def _require_shallow(text: str, where: str) -> None:
    if text.count("[") + text.count("{") <= MOST_NESTING:
        return
    depth = 0
    for bracket in _BRACKET.finditer(_STRING.sub("", text)):
        depth += 1 if bracket[0] in "[{" else -1
        if depth > MOST_NESTING:
            raise UsageError(f"{where}, is nested deeper than the limit of {MOST_NESTING} levels.")


def _parsed(text: str, where: str, advice: str, keep_digits: bool) -> Any:
    _require_shallow(text, where)
    try:
        return json.loads(text, parse_float=WrittenNumber.of if keep_digits else None)
    except ValueError as error:
        raise UsageError(f"{where}, is not valid JSON: {error}. {advice}") from None


def _as_row(path: Path, number: int, row: Any) -> Row:
    if not isinstance(row, dict):
        raise UsageError(
            f"{path}, row {number}, is not a JSON object. Each row must be one, with named fields."
        )
    return number, row


def jsonl_rows(path: Path, keep_digits: bool = True, may_be_growing: bool = False) -> Iterator[Row]:
    for number, line in enumerate(checked_lines(path), 1):
        if may_be_growing and not line.endswith("\n"):
            return
        # Files that were joined end to end have a byte-order mark at each seam.
        if text := line.lstrip("\ufeff").strip():
            row = _parsed(text, f"{path}, row {number}", "Each line must be one whole object.", keep_digits)
            yield _as_row(path, number, row)


def json_rows(path: Path) -> Iterator[Row]:
    if path.stat().st_size > MOST_JSON_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MOST_JSON_BYTES >> 30} GiB for JSON. Use JSONL or parquet."
        )
    with open_text(path) as file:
        text = file.read()
    if not text.strip() or re.match(r"\s*\{[^\n]*\}[ \t\r]*\n\s*\{", text):
        # JSON lines under the wrong name, which is how `datasets` saves them.
        yield from jsonl_rows(path)
        return
    contents = _parsed(text, f"{path}, as a whole", "It must be a list of objects.", True)
    if isinstance(contents, dict):
        lists = [key for key, rows in contents.items() if isinstance(rows, list) and rows and _are_rows(rows)]
        if len(lists) > 1:
            raise UsageError(
                f"{path} holds several lists of rows ({', '.join(lists)}). Save one in its own file."
            )
        contents = contents[lists[0]] if lists else [contents]
    for number, row in enumerate(contents if isinstance(contents, list) else [contents], 1):
        yield _as_row(path, number, row)


def _are_rows(values: Sequence[Any]) -> bool:
    return isinstance(values[0], dict) and "role" not in values[0]


def parquet_rows(path: Path, batch_rows: int = 4096) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
        yield from enumerate((row for batch in file.iter_batches(batch_rows) for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole parquet file: {error}") from None


@contextlib.contextmanager
def explained_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise _not_text(path, error) from None
