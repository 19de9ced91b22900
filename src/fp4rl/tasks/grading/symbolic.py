"""Symbolic comparison under a time limit, from any number of threads.

math-verify's own limit is a signal handler, which only the main thread has and a long integer power ignores. So
it runs in processes that the limit kills. They are forked from one that has loaded it, so a new one costs nothing.
"""

import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from fp4rl.errors import Fp4rlError

AT_ONCE = 8
_START_SECONDS = 120


class _Workers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must not talk over its parent's sockets."""
        self._server: subprocess.Popen[bytes] | None = None
        self._idle: list[socket.socket] = []
        self._lock, self._places = threading.Lock(), threading.Semaphore(AT_ONCE)

    def _start_server(self) -> None:
        # -P keeps this folder off the path, where numbers.py would hide the standard library's.
        command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _worker(self) -> socket.socket:
        """One that is known to be alive, so that its silence can only mean the time limit."""
        with self._lock:
            while self._idle:
                if _ask(worker := self._idle.pop(), None):
                    return worker
                worker.close()
            if self._server is None or self._server.poll() is not None:
                self._start_server()
            worker, theirs = socket.socketpair()
            with theirs, contextlib.suppress(OSError):
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
        worker.settimeout(_START_SECONDS)
        if not _ask(worker, None):
            script = Path(__file__).with_name("symbolic_worker.py")
            raise Fp4rlError(
                f"the math grader's process did not start. To see why, run: {sys.executable} -P {script}"
            )
        worker.settimeout(None)
        return worker

    def compare(self, answer: str, label: str, seconds: float) -> bool | None:
        with self._places, contextlib.ExitStack() as closing:
            worker = closing.enter_context(self._worker())
            if reply := _ask(worker, [answer, label, seconds]):
                closing.pop_all()
                self._idle.append(worker)
            return reply == b"1" if reply else None

    def stop(self) -> None:
        if self._server is not None:
            self._server.kill()
            self._server.wait()


def _ask(worker: socket.socket, question: object) -> bytes:
    try:
        worker.sendall(json.dumps(question).encode() + b"\n")
        return worker.recv(1)
    except (ConnectionError, TimeoutError):
        return b""


class _Outcome:
    """Threads with the same question wait for the first one's answer."""

    def __init__(self, *_question: object) -> None:
        self.lock = threading.Lock()
        self.known: list[bool | None] = []


_WORKERS, _outcome = _Workers(), functools.lru_cache(maxsize=16384)(_Outcome)
atexit.register(_WORKERS.stop)
os.register_at_fork(after_in_child=_WORKERS.forget)
os.register_at_fork(after_in_child=_outcome.cache_clear)


def symbolically_equal(answer: str, label: str, seconds: float) -> bool | None:
    """None if the comparison ran out of time or memory. That is remembered too."""
    outcome = _outcome(answer, label, seconds)
    with outcome.lock:
        if not outcome.known:
            outcome.known.append(_WORKERS.compare(answer, label, seconds))
        return outcome.known[0]
