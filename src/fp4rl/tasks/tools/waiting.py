"""Calling async code from code that is not."""

import asyncio
import functools
import inspect
import threading
from typing import Any

_STARTING = threading.Lock()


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
    """A coroutine's result. Anything else is its own."""
    if not inspect.iscoroutine(result):
        return result
    with _STARTING:
        future = asyncio.run_coroutine_threadsafe(_without_exit(result), _loop())
    try:
        return future.result()
    finally:
        future.cancel()
