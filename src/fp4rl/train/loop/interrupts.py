"""Stopping cleanly on a signal, and giving up on a call that hangs. Both need the main thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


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
    """Yields a list that Ctrl-C and SIGTERM append to. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling(note, signal.SIGINT, signal.SIGTERM):
        yield received


class OutOfTime(BaseException):
    """Not an Exception, so that a user's `except Exception` cannot swallow it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raises OutOfTime. Uses SIGUSR2, because reward functions often use SIGALRM themselves."""
    if not _on_main_thread():
        yield
        return

    def expire(number: int, frame: FrameType | None) -> None:
        raise OutOfTime

    timer = threading.Timer(
        min(seconds, threading.TIMEOUT_MAX), signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)
    )
    timer.daemon = True
    with _handling(expire, signal.SIGUSR2):
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
