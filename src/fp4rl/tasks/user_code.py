"""Importing users' code, and putting what it raises or returns into words."""

import contextlib
import importlib
import importlib.util
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from fp4rl.arguments import Given, require_present
from fp4rl.errors import UsageError, suggestion

_SECONDS_BETWEEN_ALARMS = 0.1


def failure(error: BaseException) -> str:
    """With the last place in the user's own code."""
    not_theirs = ("<", str(Path(__file__).parent), sysconfig.get_path("stdlib"))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        # Installed packages may lie inside the standard library's folder.
        if not frame.filename.startswith(not_theirs[: 2 + ("site-packages" not in frame.filename)])
    ]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    message = f": {error}" if str(error) else ""
    return f"{type(error).__name__}{where}{message}"


def as_json(value: Any) -> Any:
    """What JSON cannot hold becomes text."""
    if isinstance(value, Mapping):
        return {str(key): as_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _exists_only_here(name: str) -> bool:
    """Another process cannot import an object that was given, the running script, or a module made in memory."""
    location = name.rpartition(":")[0]
    module = sys.modules.get(location)
    is_unsaved = module is not None and not getattr(module.__spec__, "origin", None)
    return isinstance(name, Given) or location == "__main__" or is_unsaved


def can_leave(names: Sequence[str], notify: Callable[[str], None]) -> bool:
    """Whether all of this code can run in another process."""
    if local := next(filter(_exists_only_here, names), None):
        cause = (
            "was given as an object" if isinstance(local, Given) else "cannot be imported by another process"
        )
        notify(f"{local} {cause}, so it runs in this process, and may not be stoppable.")
    return not local


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        # A console script, unlike `python -m`, does not search the current folder.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"fp4rl_reward_{Path(location).stem}", location)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Importer:
    """Imports each file once, so that the things from one file share its module."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def module(self, field: str, name: str, location: str) -> ModuleType:
        try:
            with contextlib.chdir(Path.cwd()):
                module = self._modules[location] = self._modules.get(location) or _import(location)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"{field} is {name!r}, but importing {location} raised {type(error).__name__}: {error}"
            ) from None
        return module

    def callable(self, field: str, name: str, kind: str = "function") -> Any:
        """`name` is file.py:NAME or package.module:NAME."""
        if isinstance(name, Given):
            return name.value
        require_present(field, name)
        location, _, attribute = name.rpartition(":")
        module = self.module(field, name, location)
        if not callable(found := getattr(module, attribute, None)):
            raise UsageError(
                f"{field} is {name!r}, but {location} has no such {kind}.{suggestion(attribute, vars(module))}"
            )
        return found


class Overdue(BaseException):
    """Not an Exception, so that a user's `except Exception` cannot swallow it."""


@contextlib.contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Raises Overdue on the main thread. The system keeps the time, so it also ends a power or a regex."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise Overdue

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e6), _SECONDS_BETWEEN_ALARMS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
