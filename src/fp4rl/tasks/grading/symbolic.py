"""Symbolic comparison under a time limit, from any number of threads.

math-verify's own limit is a signal handler, which only the main thread has and a long integer power ignores. So
it runs in processes that the limit kills. They are forked from one that has loaded it, so a new one costs nothing.
"""

import functools
import os
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from fp4rl.errors import Fp4rlError
from fp4rl.processes.parent import Channel, ConnectionLost, Worker

AT_ONCE = 8
_START_SECONDS = 120
_PROGRAM = Path(__file__).with_name("symbolic_worker.py")


def _responds(fork: Channel) -> bool:
    fork.send(seconds=_START_SECONDS)
    try:
        fork.receive(_START_SECONDS)
    except (ConnectionLost, TimeoutError):
        return False
    return True


def _did_not_start() -> Fp4rlError:
    # -P keeps this folder off the path, where numbers.py would hide the standard library's.
    return Fp4rlError(
        f"the math grader's process did not start. To see why, run: {sys.executable} -P {_PROGRAM}"
    )


class _Pool:
    """Up to AT_ONCE forks of one worker, each lent to one thread at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must not talk over its parent's connections."""
        self._worker: Worker | None = None
        self._idle: list[Channel] = []
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(AT_ONCE)

    def _new_fork(self) -> Channel:
        try:
            if self._worker is None or not self._worker.is_running:
                self._worker = Worker(_PROGRAM, is_isolated=True, start_seconds=_START_SECONDS)
            fork, _ = self._worker.fork()
        except (ConnectionLost, TimeoutError):
            raise _did_not_start() from None
        return fork

    def _live_fork(self) -> Channel:
        """One that is known to be alive, so that its death can only mean a limit."""
        with self._lock:
            while self._idle:
                fork = self._idle.pop()
                if _responds(fork):
                    return fork
                fork.close()
            fork = self._new_fork()
        if not _responds(fork):
            raise _did_not_start()
        return fork

    def compare(self, answer: str, label: str, in_order: bool, seconds: float) -> bool | None:
        with self._slots:
            fork = self._live_fork()
            try:
                fork.send(answer, label, in_order, seconds=float(seconds))
                is_equal = fork.receive()["is_equal"]
            except ConnectionLost:
                fork.close()
                return None
            except BaseException:
                fork.close()
                raise
            self._idle.append(fork)
            return bool(is_equal)


@dataclass
class _Comparison:
    """Threads with the same question wait for the first one's result."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    is_done: bool = False
    result: bool | None = None


@functools.lru_cache(maxsize=16384)
def _comparison(answer: str, label: str, in_order: bool, seconds: float) -> _Comparison:
    return _Comparison()


_POOL = _Pool()
os.register_at_fork(after_in_child=_POOL.forget)
os.register_at_fork(after_in_child=_comparison.cache_clear)


def symbolically_equal(answer: str, label: str, in_order: bool, seconds: float) -> bool | None:
    """None if the comparison ran out of time or memory. That is remembered too."""
    comparison = _comparison(answer, label, in_order, seconds)
    with comparison.lock:
        if not comparison.is_done:
            comparison.result = _POOL.compare(answer, label, in_order, seconds)
            comparison.is_done = True
        return comparison.result
