"""The child's side: a worker's start, and the loops that its program chooses from."""

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from fp4rl.errors import UsageError
from fp4rl.processes.tree import kill_tree

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_SECONDS_TO_TIDY = 10
SECONDS_TO_EXIT = 2
"""What a worker is given to end by itself. Its forks get half of that."""

Watchdog = Callable[[float], contextlib.AbstractContextManager[Any]]
"""Surrounds the work on a request, and is given the request's time limit."""


def reply(parent: Connection, contents: Mapping[str, Any]) -> None:
    sys.stdout.flush()
    parent.send_bytes(json.dumps(contents).encode())


def serve_requests(
    parent: Connection, answer: Callable[..., Mapping[str, Any]], watchdog: Watchdog = contextlib.nullcontext
) -> None:
    """Replies with what `answer` makes of each request's arguments, until the parent hangs up."""
    with parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            arguments, seconds = parent.recv()
            with watchdog(seconds):
                try:
                    reply(parent, answer(*arguments))
                except UsageError as error:
                    reply(parent, {"error": str(error)})


def serve_forks(parent: Connection, serve: Callable[..., None]) -> NoReturn:
    """For each Worker.fork(*arguments), a copy of this process runs serve(its own connection, *arguments)."""
    # Forks leave no zombies, and their collections touch no shared page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    forks: list[int] = []
    try:
        while True:
            descriptor = recv_handle(parent)
            arguments, _ = parent.recv()
            # Until the fork has handlers of its own, a stop signal would end it.
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            pid = os.fork()
            if pid == 0:
                _run_fork(serve, descriptor, arguments)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            os.close(descriptor)
            forks = [*filter(_is_running, forks), pid]
            reply(parent, {"pid": pid})
    finally:
        _end_forks(forks)


def _is_running(fork: int) -> bool:
    """Another process may have been given its id since, but not in this session."""
    try:
        return os.getsid(fork) == os.getsid(0)
    except (ProcessLookupError, PermissionError):
        return False


def _end_forks(forks: list[int]) -> None:
    """Idle ones end by themselves once the parent has gone. One in a call that hangs would not."""
    deadline = time.monotonic() + SECONDS_TO_EXIT / 2
    while any(map(_is_running, forks)) and time.monotonic() < deadline:
        time.sleep(0.01)
    for fork in filter(_is_running, forks):
        kill_tree(fork)


def _run_fork(serve: Callable[..., None], descriptor: int, arguments: tuple[Any, ...]) -> NoReturn:
    try:
        # In a group of its own, it can be killed with all that it starts.
        os.setpgid(0, 0)
        _ignore_stop_signals()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(descriptor, False)
        if "torch" in sys.modules:
            # OpenMP's threads do not survive a fork, and a parallel operation would wait for them for ever.
            sys.modules["torch"].set_num_threads(1)
        serve(Connection(descriptor), *arguments)
        signal.signal(signal.SIGALRM, lambda *_: kill_tree(os.getpid()))
        signal.alarm(_SECONDS_TO_TIDY)
        # Its objects' temporary files and folders go with it.
        gc.collect()
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        kill_tree(os.getpid())
        os._exit(1)


def _handle_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _ignore_stop_signals() -> None:
    """A cluster signals all of a job's processes, but the parent decides when this one ends."""
    _handle_stop_signals(lambda *_: None)


def _load(program: str | Path) -> ModuleType:
    if isinstance(program, str):
        return importlib.import_module(program)
    spec = importlib.util.spec_from_file_location(program.stem, program)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start_guard(descriptor: int) -> None:
    """A process that ends this one, whatever it is doing, once the parent has gone.

    Standard input is a pipe that the parent holds and never writes to, so it ends when the parent does.
    """
    worker = os.getpid()
    if os.fork() == 0:
        try:
            # It must keep neither the connection nor the user's output open.
            for kept_open in (descriptor, 1, 2):
                with contextlib.suppress(OSError):
                    os.close(kept_open)
            os.read(0, 1)
            time.sleep(SECONDS_TO_EXIT)
            kill_tree(worker)
        finally:
            os._exit(0)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)


def main(descriptor: int) -> None:
    _ignore_stop_signals()
    _start_guard(descriptor)
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    # What users' code forks must be able to be stopped, and must not hide this process's death.
    os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
    os.register_at_fork(after_in_child=parent.close)
    with contextlib.suppress(EOFError, ConnectionError):
        (program, path), _ = parent.recv()
        if path is not None:
            sys.path[:] = path
        # Only now, because unpickling them may need that path.
        arguments, _ = parent.recv()
        try:
            _load(program).serve(parent, *arguments)
        except UsageError as error:
            reply(parent, {"error": str(error)})
