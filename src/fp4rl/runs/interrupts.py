"""Stopping cleanly on a signal, and giving up on a call that hangs. Both need the main thread."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

_GRACE_SECONDS = 0.5


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def _handling(handler: Callable[[int, FrameType | None], None], *signals: signal.Signals) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in signals} if _on_main_thread() else {}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


@contextlib.contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yields a list that Ctrl-C, SIGTERM, SIGHUP and SIGUSR1 append to. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    # Under nohup, or in a program with handlers of its own, these two stay as they are.
    unclaimed = [
        number for number in (signal.SIGHUP, signal.SIGUSR1) if signal.getsignal(number) == signal.SIG_DFL
    ]
    with _handling(note, signal.SIGINT, signal.SIGTERM, *unclaimed):
        yield received


class OutOfTime(BaseException):
    """Not an Exception, so that a user's `except Exception` cannot swallow it."""


class Abandoned(BaseException):
    """The run was asked to stop, and does not wait for this call."""


@contextlib.contextmanager
def time_limit(seconds: float, stop_requests: Sequence[int] = ()) -> Iterator[None]:
    """Raises OutOfTime, or Abandoned soon after a stop is requested.

    Uses SIGUSR2, because reward functions often use SIGALRM themselves.
    """
    if not _on_main_thread():
        yield
        return
    done = threading.Event()
    main = threading.get_ident()
    deadline = time.monotonic() + seconds

    def watch() -> None:
        while not stop_requests and (left := deadline - time.monotonic()) > 0:
            if done.wait(min(left, _GRACE_SECONDS)):
                return
        if not done.wait(_GRACE_SECONDS if stop_requests else 0):
            signal.pthread_kill(main, signal.SIGUSR2)

    def expire(number: int, frame: FrameType | None) -> None:
        if not done.is_set():
            raise Abandoned if stop_requests else OutOfTime

    watcher = threading.Thread(target=watch, daemon=True)
    with _handling(expire, signal.SIGUSR2):
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
