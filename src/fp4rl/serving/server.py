"""Runs the routes and the sampler's thread together, on a socket that is open already."""

import contextlib
import gc
import socket
import threading
from collections.abc import Iterator

import uvicorn

from fp4rl.serving.app import build_app
from fp4rl.serving.service import Service

# For clients that have stopped reading or sending. All others are answered at once.
_GRACE_SECONDS = 5


class Server(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket) -> None:
        super().__init__(
            uvicorn.Config(
                build_app(service),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )
        self._worker, self._listener = service.worker, listener

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A full collection would walk torch's million objects, and stall the GPU meanwhile.
        gc.freeze()
        self._worker.start()
        await super().startup([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._worker.stop()
        await super().shutdown([self._listener])
        gc.unfreeze()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        thread = threading.Thread(target=self.run, name="server", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.should_exit = True
            thread.join()
