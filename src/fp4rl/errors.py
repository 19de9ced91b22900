"""The package's errors, and the checks that word them."""

import difflib
import platform
from collections.abc import Iterable
from typing import TypeVar

Value = TypeVar("Value")


class Fp4rlError(Exception):
    """Something the package can explain: the command line prints it without a traceback."""


class UsageError(Fp4rlError, ValueError):
    """A caller's mistake. The message names the field, the value, the rule and the fix."""


class UnsupportedSystemError(Fp4rlError, ImportError):
    """Raised on import of the parts that need POSIX processes, signals and files."""


def require_supported_system() -> None:
    if (system := platform.system()) not in ("Linux", "Darwin"):
        raise UnsupportedSystemError(
            f"this system is {system or 'unknown'}, but fp4rl needs Linux (on Windows, use WSL 2). Only its layers, "
            "recipes and objectives import here."
        )


def suggestion(value: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest choice, or nothing if none is close."""
    close = difflib.get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_choice(field: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices)
        raise UsageError(f"{field} is {value!r}, but must be one of: {listed}.{suggestion(value, choices)}")


def require(holds: bool, field: str, value: object, rule: str) -> None:
    """Refuse `value` unless `holds`. `rule` completes "must ..." and ends with the fix if it needs one."""
    if not holds:
        raise UsageError(f"{field} is {value!r}, but must {rule}.")


def require_setting(settings: object, field: str, holds: object, rule: str) -> None:
    require(bool(holds), field, getattr(settings, field), rule)


def require_at_least(settings: object, minimum: float, *fields: str) -> None:
    """Check the named attributes of `settings`. None, which stands for "not set", passes."""
    for field in fields:
        value = getattr(settings, field)
        require(value is None or minimum <= value < float("inf"), field, value, f"be at least {minimum}")


def required(field: str, value: Value | None) -> Value:
    if not value:
        raise UsageError(f"{field} is not set, but this command needs it. Add --{field.replace('_', '-')}.")
    return value
