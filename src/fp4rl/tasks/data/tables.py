"""Rows of CSV and TSV files, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import lookup
from fp4rl.tasks.data.columns import Columns
from fp4rl.tasks.data.files import MOST_ROW_BYTES, Row, checked_lines

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50


def _find_header(path: Path, is_prompt_column: Callable[[str], bool]) -> tuple[int, str, list[str]] | None:
    """The header's line, the delimiter and the names. A line of one name may be a title, so it comes last."""
    lone = None
    lines = list(itertools.islice(checked_lines(path), _HEADER_WITHIN))
    for number, line in enumerate(lines, 1):
        splits = {mark: next(csv.reader([line.rstrip("\r\n")], delimiter=mark), []) for mark in _DELIMITERS}
        for mark, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [cell.strip() for cell in cells]
            if any(map(is_prompt_column, names)):
                if sum(map(bool, names)) > 1:
                    return number, mark, names
                is_tabbed = len(names) == 1 and path.suffix.lower() == ".tsv"
                lone = lone or (number, "\t" if is_tabbed else mark, names)
    if lone is None and any(map(str.strip, lines)):
        first = next(filter(str.strip, lines)).strip()
        raise UsageError(
            f"{path} has no header with a prompt column in its first {_HEADER_WITHIN} rows. It starts with "
            f"{first!r:.80}. Name the column with --prompt-column."
        )
    return lone


def table_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """The header is the row that names a prompt column. A row's number is that of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    number = 1
    try:
        if (header := _find_header(path, columns.is_prompt)) is None:
            return
        skipped, delimiter, names = header
        folded = [name.lower() for name in names if name]
        if repeated := sorted({name for name in folded if folded.count(name) > 1}):
            raise UsageError(f"{path}, row {skipped}: the column {repeated[0]!r} comes twice. Rename one.")
        lines = itertools.islice(checked_lines(path), skipped - 1, None)
        # A header typed with a space after each comma says that the rows were too.
        is_spaced = f"{delimiter} " in next(lines)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
        number = skipped + 1
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.strip("\ufeff ") for cell in cells] != names:
                row = _named(cells, names, delimiter, f"{path}, row {number}")
                if delimiter == ";":
                    _refuse_decimal_commas(row, columns, f"{path}, row {number}")
                yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, row {number}: its quotes are broken ({error}). Double any inner quote."
        ) from None


def _refuse_decimal_commas(row: dict[str, str], columns: Columns, where: str) -> None:
    """Spreadsheets that save with semicolons also write 12.5 as 12,5, which the grader would read as a list."""
    for _, label in lookup(row, columns.label_names):
        if re.fullmatch(r"\s*-?\d+,\d+\s*", label):
            raise UsageError(
                f"{where}: its label {label!r} may be a decimal, a list or thousands. Write 12.5, '12, 5' or 12500."
            )


def _named(cells: list[str], names: list[str], delimiter: str, where: str) -> dict[str, str]:
    if any(map(str.strip, cells[len(names) :])) or len(cells) < len(names) - _unnamed_tail(names):
        raise UsageError(
            f"{where}: it has {len(cells)} cells, but the header has {len(names)}. "
            f"Put quotes around text that holds {delimiter!r} or a line break."
        )
    return {name: re.sub(r"\r\n?", "\n", cell) for name, cell in zip(names, cells, strict=False) if name}


def _unnamed_tail(names: list[str]) -> int:
    return len(list(itertools.takewhile(lambda name: not name, reversed(names))))
