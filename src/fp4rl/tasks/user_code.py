"""Users' code: importing it, waiting for it, and putting what it raises or returns into words."""

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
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
from fp4rl.processes.parent import ConnectionLost, RemoteError
from fp4rl.processes.tree import SECONDS_BETWEEN_READINGS, Stopwatch

_SECONDS_BETWEEN_ALARMS = 0.1
_STARTING_LOOP = threading.Lock()


def _is_users(filename: str) -> bool:
    if filename.startswith(("<", str(Path(__file__).parent))):
        return False
    # Installed packages may lie inside the standard library's folder.
    return "site-packages" in filename or not filename.startswith(sysconfig.get_path("stdlib"))


def failure(error: BaseException) -> str:
    """The error in words, with the last place in the user's own code."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    message = f": {error}" if str(error) else ""
    return f"{type(error).__name__}{where}{message}"


@contextlib.contextmanager
def worker_failures_as(kind: type[UsageError], title: str) -> Iterator[None]:
    """Around a request to a worker that runs the code which `title` names."""
    try:
        yield
    except ConnectionLost as how:
        raise kind(f"the process of {title} {how}. Fix the function.") from None
    except RemoteError as error:
        raise kind(str(error)) from None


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


def can_run_in_worker(names: Sequence[str], notify: Callable[[str], None]) -> bool:
    """Whether all of this code can run in another process. If not, the user is told why."""
    for name in names:
        if _exists_only_here(name):
            is_object = isinstance(name, Given)
            cause = "was given as an object" if is_object else "cannot be imported by another process"
            notify(f"{name} {cause}, so it runs in this process, and may not be stoppable.")
            return False
    return True


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        # A console script, unlike `python -m`, does not search the current folder.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"fp4rl_reward_{Path(location).stem}", location)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


class Importer:
    """Imports each file once, so that the things from one file share its module."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def module(self, field: str, name: str, location: str) -> ModuleType:
        if location in self._modules:
            return self._modules[location]
        try:
            # It may change folder, and the run's paths may be relative.
            with contextlib.chdir(Path.cwd()):
                self._modules[location] = _import(location)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"{field} is {name!r}, but importing {location} raised {type(error).__name__}: {error}"
            ) from None
        return self._modules[location]

    def callable(self, field: str, name: str, kind: str = "function", may_be_mapping: bool = False) -> Any:
        """`name` is file.py:NAME or package.module:NAME."""
        if isinstance(name, Given):
            return name.value
        require_present(field, name)
        location, _, attribute = name.rpartition(":")
        module = self.module(field, name, location)
        found = getattr(module, attribute, None)
        if not callable(found) and not (may_be_mapping and isinstance(found, Mapping)):
            raise UsageError(
                f"{field} is {name!r}, but {location} has no such {kind}.{suggestion(attribute, vars(module))}"
            )
        return found


class Overdue(BaseException):
    """Not an Exception, so that a user's `except Exception` cannot swallow it."""


@contextlib.contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Raises Overdue on the main thread. The system keeps the time, so it also ends a power or a regex.

    Time spent waiting for a core does not count.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    stopwatch = Stopwatch(os.getpid())
    is_armed = True

    def ring_in(delay: float) -> None:
        signal.setitimer(signal.ITIMER_REAL, min(delay, SECONDS_BETWEEN_READINGS))

    def check(*_: object) -> None:
        if not is_armed:
            return
        left = seconds - stopwatch.read()
        if left > 0:
            ring_in(left)
            return
        # The user's code may swallow this one.
        ring_in(_SECONDS_BETWEEN_ALARMS)
        raise Overdue

    previous = signal.signal(signal.SIGALRM, check)
    try:
        ring_in(seconds)
        yield
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, so that a user's clients and locks stay usable."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _without_exit(coroutine: Any) -> Any:
    try:
        return await coroutine
    except SystemExit as error:
        # It would stop the loop.
        raise RuntimeError(f"it exited with status {error.code}") from error


def awaited(result: Any) -> Any:
    """Runs a coroutine to its result. Anything else is returned as it is."""
    if not inspect.iscoroutine(result):
        return result
    with _STARTING_LOOP:
        future = asyncio.run_coroutine_threadsafe(_without_exit(result), _loop())
    try:
        return future.result()
    finally:
        future.cancel()
