"""Reads bodies and turns them into work, within bounds on memory. Large ones never hold up small ones."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from fp4rl.serving.fields import ApiError

Prepared = TypeVar("Prepared")

_SMALL_BYTES = 64 << 10
_LARGEST_BODIES_HELD = 4


class Intake:
    def __init__(self, max_body_mib: int) -> None:
        self._max_body_mib = max_body_mib
        self._large_turn = asyncio.Lock()
        self.held_bytes = 0
        """Of the large bodies that are arriving, or waiting for their turn."""

    async def take(self, request: Request, prepare: Callable[[bytearray], Prepared]) -> Prepared:
        """`prepare` runs in a thread, since it may take seconds, during which the other streams must flow."""
        # A web page can post any other type to this machine without asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the header Content-Type must be application/json.")
        self._require_size(int(request.headers.get("content-length", 0)))
        raw = bytearray()
        held = 0
        try:
            async for part in request.stream():
                raw += part
                self._require_size(len(raw))
                if len(raw) > _SMALL_BYTES:
                    self._hold(len(raw) - held)
                    held = len(raw)
            if not held:
                return await asyncio.to_thread(prepare, raw)
            # Parsed, a body may take many times its size.
            async with self._large_turn:
                return await asyncio.to_thread(prepare, raw)
        except ClientDisconnect:
            raise ApiError(400, "the body ends early.") from None
        finally:
            self.held_bytes -= held
            # An error's traceback would keep it until the next garbage collection.
            raw.clear()

    def _require_size(self, size: int) -> None:
        if size > self._max_body_mib << 20:
            message = f"the body is larger than {self._max_body_mib} MiB, the server's --max-body-mib."
            raise ApiError(413, message)

    def _hold(self, more: int) -> None:
        if self.held_bytes + more > _LARGEST_BODIES_HELD * self._max_body_mib << 20:
            raise ApiError(429, "too many large bodies are arriving. Try again later.", code="queue_full")
        self.held_bytes += more
