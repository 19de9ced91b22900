"""Reading rows from JSON, CSV and parquet files, within limits of size and nesting, and from the hub."""

import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import MOST_ROW_BYTES, WrittenNumber, lookup
from fp4rl.tasks.data.class_labels import dataset_rows, stored_features, with_class_names
from fp4rl.tasks.data.columns import Columns

Row = tuple[int, dict[str, Any]]
"""A row's number, counted from 1, and its columns."""

MOST_JSON_BYTES = 1 << 30
MOST_NESTING = 32
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", *TABLE_SUFFIXES)

# json.loads() would build a new one for each row.
_DECODER_OF_DIGITS = json.JSONDecoder(parse_float=WrittenNumber.of)
_STRING = re.compile(r'"[^"\\]*+(?>(?:\\.[^"\\]*+)*)"?', re.DOTALL)
_BRACKET = re.compile(r"[\[\]{}]")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_CONTINENTAL_NUMBER = re.compile(r"[-−€\s]*(?:\d+(?:[.\s]\d{3})*,\d+|[1-9]\d{0,2}(?:\.\d{3})+)\s*[%€]?")
_HUB_NAME = re.compile(r"(?:hub:)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.-]+))?")


def file_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """The file's suffix decides how it is read. A table's header is found by the names in `columns`."""
    table_rows = functools.partial(_table_rows, columns=columns)
    readers: dict[str, Callable[[Path], Iterator[Row]]] = {
        ".jsonl": _json_lines_or_list,
        ".ndjson": _json_lines_or_list,
        ".json": _json_rows,
        ".parquet": parquet_rows,
        **dict.fromkeys(TABLE_SUFFIXES, table_rows),
    }
    with explained_read_errors(path):
        if not path.is_file():
            raise UsageError(
                f"data is {str(path)!r}, but there is no such file. "
                "Give a data file, a folder of them, 'arithmetic', gym:NAME or hub:OWNER/NAME."
            )
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(
                f"data is {str(path)!r}, but its name must end in one of: {', '.join(SUFFIXES)}."
            )
        yield from readers[path.suffix.lower()](path)


@contextlib.contextmanager
def explained_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise _not_text(path, error) from None


def _open_text(path: Path) -> IO[str]:
    """UTF-8, or UTF-16 as spreadsheets save it."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")


def _checked_lines(path: Path) -> Iterator[str]:
    number = 0
    with _open_text(path) as file:
        try:
            while line := file.readline(MOST_ROW_BYTES + 1):
                number += 1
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
        return _DECODER_OF_DIGITS.decode(text) if keep_digits else json.loads(text)
    except ValueError as error:
        raise UsageError(f"{where}, is not valid JSON: {error}. {advice}") from None


def _as_row(path: Path, number: int, row: Any) -> Row:
    if not isinstance(row, dict):
        raise UsageError(
            f"{path}, row {number}, is not a JSON object. Each row must be one, with named fields."
        )
    return number, row


def jsonl_rows(path: Path, keep_digits: bool = True, may_be_growing: bool = False) -> Iterator[Row]:
    for number, line in enumerate(_checked_lines(path), 1):
        if may_be_growing and not line.endswith("\n"):
            return
        # Files that were joined end to end have a byte-order mark at each seam.
        if text := line.lstrip("\ufeff").strip():
            row = _parsed(text, f"{path}, row {number}", "Each line must be one whole object.", keep_digits)
            yield _as_row(path, number, row)


def _json_lines_or_list(path: Path) -> Iterator[Row]:
    """People also save one list of all rows under this name."""
    with _open_text(path) as file:
        opening = file.read(1024)
    return _json_rows(path) if re.match(r"\s*\[\s*\{", opening) else jsonl_rows(path)


def _json_rows(path: Path) -> Iterator[Row]:
    if path.stat().st_size > MOST_JSON_BYTES:
        raise UsageError(
            f"{path} is over the limit of {MOST_JSON_BYTES >> 30} GiB for JSON. Use JSONL or parquet."
        )
    with _open_text(path) as file:
        text = file.read()
    if not text.strip() or re.match(r"\s*\{[^\n]*\}[ \t\r]*\n\s*\{", text):
        # JSON lines under the wrong name, which is how `datasets` saves them.
        yield from jsonl_rows(path)
        return
    contents = _parsed(text, f"{path}, as a whole", "It must be a list of objects.", keep_digits=True)
    if isinstance(contents, dict):
        lists = [key for key, rows in contents.items() if _are_rows(rows)]
        if len(lists) > 1:
            raise UsageError(
                f"{path} holds several lists of rows ({', '.join(lists)}). Save one in its own file."
            )
        contents = contents[lists[0]] if lists else [contents]
    rows = contents if isinstance(contents, list) else [contents]
    for number, row in enumerate(rows, 1):
        yield _as_row(path, number, row)


def _are_rows(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and "role" not in value[0]


def parquet_rows(path: Path, batch_rows: int = 4096) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
        rows = (row for batch in file.iter_batches(batch_rows) for row in batch.to_pylist())
        yield from with_class_names(rows, stored_features(file.schema_arrow.metadata), path)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is not a whole parquet file: {error}") from None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(path: Path, columns: Columns) -> _Header | None:
    """The line that names a prompt column. A line of one name may be a title, so it is the last choice."""
    lone = None
    lines = list(itertools.islice(_checked_lines(path), _HEADER_WITHIN))
    for number, line in enumerate(lines, 1):
        splits = {mark: next(csv.reader([line.rstrip("\r\n")], delimiter=mark), []) for mark in _DELIMITERS}
        for mark, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            names = [cell.strip() for cell in cells]
            if not any(map(columns.is_prompt, names)):
                continue
            if len([name for name in names if name]) > 1:
                return _Header(number, mark, names)
            if lone is None:
                is_tabbed = len(names) == 1 and path.suffix.lower() == ".tsv"
                lone = _Header(number, "\t" if is_tabbed else mark, names)
    if lone is None and any(map(str.strip, lines)):
        first = next(filter(str.strip, lines)).strip()
        raise UsageError(
            f"{path} has no header with a prompt column in its first {_HEADER_WITHIN} rows. It starts with "
            f"{first!r:.80}. Name the column with --prompt-column."
        )
    return lone


def _table_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Of CSV and TSV, as spreadsheets save them. A row's number is that of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    number = 1
    try:
        header = _find_header(path, columns)
        if header is None:
            return
        _require_distinct_names(header, path)
        lines = itertools.islice(_checked_lines(path), header.line - 1, None)
        # A header typed with a space after each comma says that the rows were too.
        is_spaced = f"{header.delimiter} " in next(lines)
        reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced)
        number = header.line + 1
        for cells in reader:
            # Files that were joined end to end have a header at each seam.
            is_header = [cell.strip("\ufeff ") for cell in cells] == header.names
            if any(map(str.strip, cells)) and not is_header:
                where = f"{path}, row {number}"
                row = _named_cells(cells, header, where)
                if header.delimiter == ";":
                    _refuse_decimal_commas(row, columns, where)
                yield number, row
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, row {number}: its quotes are broken ({error}). Double any inner quote."
        ) from None


def _require_distinct_names(header: _Header, path: Path) -> None:
    names = [name.lower() for name in header.names if name]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise UsageError(f"{path}, row {header.line}: the column {min(repeated)!r} comes twice. Rename one.")


def _refuse_decimal_commas(row: dict[str, str], columns: Columns, where: str) -> None:
    """Spreadsheets that save with semicolons write 12.5 as 12,5 and 1200 as 1.200, which the grader misreads."""
    for _, label in lookup(row, columns.label_names):
        if _CONTINENTAL_NUMBER.fullmatch(label.strip()):
            raise UsageError(
                f"{where}: its label {label!r} may be a decimal, a list or thousands. Write 12.5, '12, 5' or 12500, "
                "or save the file with commas between its cells."
            )


def _named_cells(cells: list[str], header: _Header, where: str) -> dict[str, str]:
    names = header.names
    has_extra_text = any(cell.strip() for cell in cells[len(names) :])
    lacks_named_cells = any(names[len(cells) :])
    if has_extra_text or lacks_named_cells:
        raise UsageError(
            f"{where}: it has {len(cells)} cells, but the header has {len(names)}. "
            f"Put quotes around text that holds {header.delimiter!r} or a line break."
        )
    return {name: _cell_text(cell) for name, cell in zip(names, cells, strict=False) if name}


def _cell_text(cell: str) -> str:
    """Exports write ="025" to keep a spreadsheet from changing a text."""
    guarded = re.fullmatch(r'="([^"]*)"', cell)
    return re.sub(r"\r\n?", "\n", guarded[1] if guarded else cell)


def is_hub_name(source: str) -> bool:
    """Without `hub:`, only what cannot be a mistyped path: no file's suffix, and no such folder here."""
    if source.startswith("hub:"):
        return True
    found = _HUB_NAME.fullmatch(source)
    return bool(found and not re.search(r"\.[A-Za-z]+$", found[1]) and not Path(source).parent.exists())


def hub_repository(source: str) -> str | None:
    """OWNER/NAME, if the source is on the hub."""
    found = _HUB_NAME.fullmatch(source)
    return found[1] if found and is_hub_name(source) else None


def hub_rows(source: str) -> Iterator[Row]:
    """Of a data set on the Hugging Face hub, named hub:OWNER/NAME[:CONFIG][@SPLIT]."""
    if not (found := _HUB_NAME.fullmatch(source)):
        raise UsageError(f"data is {source!r}, but must have the form hub:OWNER/NAME[:CONFIG][@SPLIT].")
    repository, config, split = found.groups()
    try:
        import datasets
    except ImportError:
        raise UsageError(
            f"data is {source!r}, which is no file here. To read it from the hub: pip install 'fp4rl[datasets]'."
        ) from None
    try:
        splits = datasets.load_dataset(repository, config)
    except Exception as error:  # The hub's client raises many unrelated types.
        reason = " ".join((str(error) or type(error).__name__).split())
        raise UsageError(
            f"data is {source!r}, but that is no file and the hub did not serve it: {reason}"
        ) from None
    if split not in splits and (split or len(splits) > 1):
        raise UsageError(f"data is {source!r}, but must end in one of its splits: @{', @'.join(splits)}.")
    return dataset_rows(splits[split or next(iter(splits))], source)
