"""Settings are text, so that a run can store them. From Python they may also be the objects themselves."""

import dataclasses
import math
import os
import sys
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any, TypeAlias

from fp4rl.errors import UsageError, require

if TYPE_CHECKING:
    TextOrObject: TypeAlias = str | Any
    TextsOrObjects: TypeAlias = tuple[str, ...] | Any
else:
    # What flags and files can say.
    TextOrObject = str
    TextsOrObjects = tuple[str, ...]

PYTHON = "python:"
ROWS = "rows:"
NUMBER_NAMES: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}


class Given(str):
    """The name that is stored for an object, with the object."""

    value: Any

    @classmethod
    def of(cls, name: str, value: Any) -> "Given":
        given = cls(name)
        given.value = value
        return given

    def __deepcopy__(self, memo: object) -> "Given":
        return self


def require_present(field: str, name: str) -> None:
    """For a name that was read back from a run's settings."""
    if name.startswith((PYTHON, ROWS)) and not isinstance(name, Given):
        raise UsageError(
            f"{field} is {name!r}, which stands for an object that a Python program gave. Run that program, or give "
            f"--{field}."
        )


def _holds_rows(values: list[Any] | tuple[Any, ...]) -> bool:
    return len(values) > 0 and isinstance(values[0], Mapping)


def _plain_number(field: dataclasses.Field[Any], value: Any) -> Any:
    """A switch or a number in its field's own type, which a run can store and read back."""
    kind = next((kind for kind in NUMBER_NAMES if field.type in (kind, kind | None)), None)
    if kind is None or (value is None and field.type is not kind):
        return value
    # A sweep's values are often NumPy's.
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(number, int | float)
    fits = is_number and (kind is float or (math.isfinite(number) and kind(number) == number))
    require(fits, field.name, value, f"be {NUMBER_NAMES[kind]}")
    return kind(number)


def plain_values(settings: Any) -> None:
    """Turns the paths in a frozen dataclass into text, its lists into tuples, and its numbers into Python's."""

    def text(value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    for field in dataclasses.fields(settings):
        value = _plain_number(field, text(getattr(settings, field.name)))
        if isinstance(value, list | tuple) and not _holds_rows(value):
            value = tuple(map(text, value))
        object.__setattr__(settings, field.name, value)


def named_code(field: str, code: Any) -> str:
    """A function or class keeps the name that imports it, if it has one."""
    if isinstance(code, str):
        return code
    if not callable(code):
        raise UsageError(f"{field} is {code!r:.60}, but must be a name or a callable.")
    inner = getattr(code, "func", code)
    name = getattr(inner, "__name__", type(inner).__name__)
    module = getattr(code, "__module__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is code
    return Given.of(f"{module}:{name}" if is_importable else PYTHON + name, code)


def named_codes(field: str, codes: Any) -> tuple[str, ...]:
    listed = codes if isinstance(codes, tuple) else [codes]
    return tuple(named_code(field, code) for code in listed)


def named_rows(field: str, rows: Any, name: str) -> str:
    if isinstance(rows, str | os.PathLike):
        return rows if isinstance(rows, str) else os.fspath(rows)
    if isinstance(rows, Mapping) or not isinstance(rows, Sized):
        message = (
            f"{field} is a {type(rows).__name__}, but must be a file, a list of rows or a datasets.Dataset."
        )
        if isinstance(rows, Mapping):
            message += f" Choose one of its parts: {', '.join(map(str, rows)):.80}."
        raise UsageError(message)
    return Given.of(ROWS + name, rows)


def _numbered_sets(field: str, sets: Any, name: str) -> tuple[str, ...]:
    is_several = isinstance(sets, tuple) and not _holds_rows(sets)
    listed = sets if is_several else [sets]
    names = []
    for number, rows in enumerate(listed, 1):
        names.append(named_rows(field, rows, name if number == 1 else f"{name}_{number}"))
    return tuple(names)


def named_sets(field: str, sets: Any) -> tuple[str, ...]:
    """One set of problems, a list of them, or a mapping from names to them."""
    if isinstance(sets, Mapping):
        return tuple(named_rows(field, rows, str(name)) for name, rows in sets.items())
    return _numbered_sets(field, sets, "eval")


def named_data(data: Any) -> str | tuple[str, ...] | None:
    """The sources to learn from. A sole one is text. A mapping is refused, since it may hold a test split."""
    if data is None:
        return None
    names = _numbered_sets("data", data, "train") or (named_rows("data", data, "train"),)
    return names if len(names) > 1 else names[0]
