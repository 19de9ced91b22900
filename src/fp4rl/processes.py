"""A process for users' code, which can be stopped whatever that does. It is sent objects, and replies in JSON."""

import contextlib
import faulthandler
import importlib
import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from fp4rl.errors import UsageError, require_supported_system

require_supported_system()

_START = "import sys; sys.path[:0] = sys.argv[3:]; from fp4rl.processes import main; main(*sys.argv[1:3])"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_SECONDS_TO_LEAVE, _ORPHAN_SECONDS = 2, 10


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _end(process: subprocess.Popen[bytes], connection: Connection, owner: int, patience: float) -> None:
    """With everything that it started. With patience, its files are flushed first."""
    if os.getpid() != owner:
        return
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    kill_group(process.pid)
    process.wait()


class Worker:
    def __init__(self, module: str, variables: Mapping[str, str] | None = None) -> None:
        """It runs `module`.serve(connection). `variables` are defaults for its environment."""
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, module, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={**(variables or {}), **os.environ},
            )
        self.close = weakref.finalize(
            self, _end, self._process, self.connection, os.getpid(), _SECONDS_TO_LEAVE
        )

    def ask(
        self, question: object, title: str, failure: type[UsageError], seconds: float | None = None
    ) -> Any:
        """After `seconds`, it ends the process and raises TimeoutError. `title` names the code in messages."""
        try:
            self.connection.send(question)
            if not self.connection.poll(seconds and min(seconds, 1e6)):
                raise TimeoutError
            reply = json.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.close()
            status = self._process.returncode
            how = (
                f"was ended by {signal.strsignal(-status)!r}"
                if status < 0
                else f"exited with status {status}"
            )
            raise failure(f"the process of {title} {how}. Fix the function.") from None
        except BaseException:
            self.close.detach()
            _end(self._process, self.connection, os.getpid(), 0)
            raise
        if "error" in reply:
            raise failure(reply["error"])
        return reply


def reply(trainer: Connection, **contents: Any) -> None:
    sys.stdout.flush()
    trainer.send_bytes(json.dumps(contents).encode())


@contextlib.contextmanager
def ending_if_orphaned(seconds: float) -> Iterator[None]:
    """If the trainer has been killed, nobody else would end a call that hangs. This needs no GIL."""
    faulthandler.dump_traceback_later(
        min(seconds + _ORPHAN_SECONDS, 1e9), exit=True, file=sys.__stderr__ or 2
    )
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _handle_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def ignore_stop_signals() -> None:
    """A cluster signals all of a job's processes, but the trainer decides when this one ends."""
    _handle_stop_signals(lambda *_: None)


def main(module: str, descriptor: str) -> None:
    ignore_stop_signals()
    os.set_inheritable(int(descriptor), False)
    trainer = Connection(int(descriptor))
    os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
    os.register_at_fork(after_in_child=trainer.close)
    with contextlib.suppress(EOFError, ConnectionError):
        importlib.import_module(module).serve(trainer)
