"""Symbolic comparison under a time limit, from any thread.

math-verify's own limit is a signal, which only the main thread receives and a long integer power ignores. So
it runs in a process that can be killed.
"""

import atexit
import json
import os
import selectors
import subprocess
import sys
import threading
from pathlib import Path

from fp4rl.errors import Fp4rlError

_START_SECONDS = 120


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def compare(self, answer: str, label: str, seconds: float) -> bool | None:
        with self._lock:
            try:
                process = self._running()
                assert process.stdin is not None
                process.stdin.write(json.dumps([answer, label]).encode() + b"\n")
                process.stdin.flush()
                reply = self._read(process, seconds)
            except BaseException:
                # A late reply must not be taken for the next question's.
                self.stop()
                raise
            if not reply:
                self.stop()
            return reply == b"true" if reply else None

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            script = Path(__file__).with_name("symbolic_worker.py")
            # -P keeps this folder off the path, where numbers.py would hide the standard library's.
            command = [sys.executable, "-P", str(script)]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            if self._read(self._process, _START_SECONDS) != b"ready":
                raise Fp4rlError(
                    f"the math grader's process did not start. Run it to see why: {' '.join(command)}"
                )
        return self._process

    @staticmethod
    def _read(process: subprocess.Popen[bytes], seconds: float) -> bytes:
        assert process.stdout is not None
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            return process.stdout.readline().strip() if selector.select(seconds) else b""

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def forget(self) -> None:
        """A forked child must not talk over its parent's pipes."""
        self._process, self._lock = None, threading.Lock()


_WORKER = _Worker()
atexit.register(_WORKER.stop)
os.register_at_fork(after_in_child=_WORKER.forget)


def symbolically_equal(answer: str, label: str, seconds: float) -> bool | None:
    """None if the comparison ran out of time or memory."""
    return _WORKER.compare(answer, label, seconds)
