"""Finding a row's columns by name, and reading what a cell holds."""

import functools
import json
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.data.files import MOST_ROW_BYTES, WrittenNumber


def folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


@functools.lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """For each name that a row with these keys may hold: its key, and what is left of a dotted name."""
    found = []
    for name in names:
        head, _, rest = name.partition(".")
        for wanted, left in dict.fromkeys([(name, ""), (head, rest)]):
            found += [(key, left) for key in keys if folded(key) == folded(wanted)]
    return found


def present(row: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """The row's own spellings of the named columns, filled or not."""
    return [key for key, _ in _spellings(tuple(row), names)]


def lookup(row: Any, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """The named columns that hold anything. Ignores letter case, and follows dots into nested columns."""
    found = []
    for key, rest in _spellings(tuple(row), names) if isinstance(row, dict) else ():
        value = row[key]
        if rest:
            found += [(f"{key}.{inner}", held) for inner, held in lookup(unpacked(value), (rest,))]
        elif value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            found.append((key, value))
    return found


def unpacked(value: Any) -> Any:
    """A table holds a conversation or a nested column as JSON text."""
    if isinstance(value, str) and value.startswith(('[{"', '{"')):
        try:
            return json.loads(value, parse_float=WrittenNumber.of)
        except (ValueError, RecursionError):
            pass
    return value


def checked_text(text: str) -> str:
    if len(text) > MOST_ROW_BYTES:
        raise UsageError(f"it is over the limit of {MOST_ROW_BYTES >> 20} MiB a row")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            "it holds half of a surrogate pair, which is not text. Fix or remove the row"
        ) from None
    return text
