"""How many connections the server keeps, and how long it waits for each client."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """uvicorn times only the pause between two requests, and its own limit lets idle connections keep others out."""

    def __init__(self, *arguments: Any, max_connections: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._max_connections = max_connections
        self.waited = 0.0
        """Seconds for which the client has now kept the server waiting."""

    @property
    def waits_for_client(self) -> bool:
        is_request_incomplete = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_request_incomplete or self.transport.get_write_buffer_size() > 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) <= self._max_connections:
            return
        others = (other for other in self.connections if isinstance(other, Connection) and other is not self)
        waiting = [other for other in others if other.waits_for_client]
        max(waiting, key=lambda other: other.waited, default=self).drop()

    def resume_writing(self) -> None:
        self.waited = 0.0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self.waited = 0.0
        super().on_response_complete()

    def pass_time(self, seconds: float, timeout: float) -> None:
        self.waited = self.waited + seconds if self.waits_for_client else 0.0
        if self.waited > timeout:
            self.drop()

    def drop(self) -> None:
        self.connections.discard(self)
        # close() would wait until the client has read what is buffered.
        self.transport.abort()
