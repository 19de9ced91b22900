"""The parent's side: starting a worker, asking it and its forks, and ending them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from fp4rl.processes.child import SECONDS_TO_EXIT
from fp4rl.processes.tree import kill_tree

# Unlike multiprocessing's start, this does not import the user's script, which then needs no __main__ guard.
_START = """
import sys
own_path = sys.path[:]
sys.path[:0] = sys.argv[2:]
from fp4rl.processes.child import main
sys.path[:] = own_path
main(int(sys.argv[1]))
"""
# The system refuses much longer waits.
_LONGEST_WAIT = 1e6


class ConnectionLost(Exception):
    """The other end has gone. From a Worker, the message says how its process ended."""


class RemoteError(Exception):
    """The other end raised a UsageError with this message."""


class Channel:
    """The parent's end of a connection whose other end runs `serve_requests`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, *arguments: Any, seconds: float | None = None) -> None:
        """`seconds` go to the other end's watchdog. If that end has gone, receive() says so."""
        with contextlib.suppress(ConnectionError):
            self.connection.send((arguments, seconds))

    def receive(self, seconds: float | None = None) -> dict[str, Any]:
        """Raises TimeoutError after `seconds`, ConnectionLost or RemoteError."""
        try:
            if seconds is not None and not self.connection.poll(min(seconds, _LONGEST_WAIT)):
                raise TimeoutError
            reply = json.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise ConnectionLost from None
        if "error" in reply:
            raise RemoteError(reply["error"])
        return dict(reply)

    def close(self) -> None:
        self.connection.close()


def _end(process: subprocess.Popen[bytes], channel: Channel, owner: int, patience: float) -> None:
    """Ends it with everything that it started. With patience, its files are flushed first."""
    if os.getpid() != owner:
        return
    channel.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    kill_tree(process.pid)
    process.wait()
    assert process.stdin is not None
    process.stdin.close()


def _how_it_ended(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.strsignal(-status)!r}"
    return f"exited with status {status}"


class Worker:
    """A new Python process. It ends when this object is closed or collected, or when this process is killed.

    One thread may use it at a time.
    """

    def __init__(
        self,
        program: str | Path,
        arguments: Sequence[Any] = (),
        *,
        variables: Mapping[str, str] | None = None,
        is_isolated: bool = False,
        start_seconds: float | None = None,
    ) -> None:
        """Runs `program`.serve(connection, *arguments), and waits for that to reply once.

        `program` is a module's name, or a file, which is loaded without its package. `variables` are defaults for
        the environment. An isolated worker is for none of the user's code: it prints nothing, finds no modules
        beside the user's script, and is given no time to exit.
        """
        ours, theirs = Pipe()
        output = subprocess.DEVNULL if is_isolated else None
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={**(variables or {}), **os.environ},
            )
        self._channel = Channel(ours)
        patience = 0 if is_isolated else SECONDS_TO_EXIT
        self._finalizer = weakref.finalize(self, _end, self._process, self._channel, os.getpid(), patience)
        self._channel.send(program, None if is_isolated else sys.path)
        try:
            self.first_reply = self.ask(*arguments, seconds=start_seconds)
        except RemoteError:
            self.close()
            raise

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, *arguments: Any, seconds: float | None = None) -> dict[str, Any]:
        """Raises what Channel.receive does. Only a RemoteError leaves the process running."""
        try:
            self._channel.send(*arguments, seconds=seconds)
            return self._channel.receive(seconds)
        except RemoteError:
            raise
        except ConnectionLost:
            self.close()
            raise ConnectionLost(_how_it_ended(self._process.returncode)) from None
        except BaseException:
            # Its late reply would pass for the next request's.
            self._finalizer.detach()
            _end(self._process, self._channel, os.getpid(), patience=0)
            raise

    def fork(self, *arguments: Any) -> tuple[Channel, int]:
        """A channel to a new copy of a worker that runs `serve_forks`, and the id of that copy's process group.

        The copy ends when the channel is closed, unless it is in the middle of a request.
        """
        ours, theirs = Pipe()
        # If the worker has gone, ask() says so.
        with theirs, contextlib.suppress(ConnectionError):
            send_handle(self._channel.connection, theirs.fileno(), self._process.pid)
        pid = self.ask(*arguments)["pid"]
        return Channel(ours), pid

    def close(self) -> None:
        self._finalizer()
