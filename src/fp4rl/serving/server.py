"""The HTTP routes and their guards, run with the sampler's thread on a socket that is open already."""

import asyncio
import contextlib
import functools
import gc
import logging
import socket
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import cast

import pydantic_core
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from fp4rl.serving.access import require_key, require_known_host
from fp4rl.serving.answers import Json
from fp4rl.serving.connections import Connection
from fp4rl.serving.fields import ApiError
from fp4rl.serving.intake import Intake
from fp4rl.serving.listening import BACKLOG, reserve_connections
from fp4rl.serving.protocol import Body, ChatBody, CompletionBody
from fp4rl.serving.service import Service

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
# For clients that have stopped reading or sending. All others are answered at once.
_GRACE_SECONDS = 5
# How often uvicorn calls on_tick(). Ticks are counted, so that no client pays for a pause of the server's.
_TICK_SECONDS = 0.1
_ACCEPTED_AT_ONCE = 16

_log = logging.getLogger(__name__)


def _encoded(value: Json) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


def _json(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: " + _encoded(chunk) + b"\n\n" for chunk in chunks)


class _Exchange(Response):
    """Sends an answer, and gives it up as soon as the client leaves.

    The status waits for the first tokens, so that a stream too can be refused with one.
    """

    def __init__(self, answer: AsyncGenerator[list[Json], None], is_stream: bool) -> None:
        super().__init__()
        self._answer = answer
        self._is_stream = is_stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(self._send(scope, receive, send))
            # A complete answer counts as a disconnection too.
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False
        ending = b"data: [DONE]\n\n"
        try:
            async with contextlib.aclosing(self._answer):
                async for chunks in self._answer:
                    if not self._is_stream:
                        return await _json(chunks[0])(scope, receive, send)
                    if not has_started:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        has_started = True
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
        except Exception as error:
            if not isinstance(error, ApiError):
                _log.exception("a request failed")
            api_error = error if isinstance(error, ApiError) else ApiError.failure(error)
            if not has_started:
                return await _json(api_error.body(), api_error.status)(scope, receive, send)
            ending = _events([api_error.body()])
        return await send({"type": "http.response.body", "body": ending})


def _service(request: Request) -> Service:
    """FastAPI caches its routes' functions for good, so one that held the service would never free the model."""
    service: Service = request.app.state.service
    return service


def _build_app(service: Service) -> FastAPI:
    settings = service.settings
    card = {"id": settings.served_name, "object": "model", "created": int(time.time()), "owned_by": "fp4rl"}
    card["max_model_len"] = service.worker.sampler.model.config.max_positions

    intake = Intake(settings.max_body_mib)

    async def check_host(request: Request) -> None:
        require_known_host(request.headers, settings)

    async def check_key(request: Request) -> None:
        require_key(request.headers, settings)

    async def exchange(kind: type[Body], request: Request) -> Response:
        service = _service(request)
        prepared = await intake.take(request, functools.partial(service.prepare, kind))
        return _Exchange(service.answer(prepared), prepared.body.stream)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_host)])
    app.state.service = service
    app.state.intake = intake
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await exchange(CompletionBody, request)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await exchange(ChatBody, request)

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        settings.require_model(name)
        return _json(card)

    @app.get("/health")
    async def health(request: Request) -> Response:
        service = _service(request)
        if not service.worker.is_healthy:
            raise ApiError(503, "the sampler keeps failing. The server's log has the details.")
        return _json({"status": "ok", "responses": service.responses})

    @app.exception_handler(ApiError)
    async def refused(_: Request, api_error: ApiError) -> Response:
        return _json(api_error.body(), api_error.status)

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        api_error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}.")
        return _json(api_error.body(), api_error.status, error.headers)

    app.include_router(v1)
    return app


class Server(uvicorn.Server):
    def __init__(self, service: Service, listener: socket.socket) -> None:
        max_connections = reserve_connections(service.settings.max_connections)
        protocol = functools.partial(Connection, max_connections=max_connections)
        config = uvicorn.Config(
            _build_app(service),
            loop="asyncio",
            http=cast(type[Connection], protocol),
            backlog=_ACCEPTED_AT_ONCE,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._worker = service.worker
        self._listener = listener
        self._client_timeout = service.settings.client_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A full collection would walk torch's million objects, and stall the GPU meanwhile.
        gc.freeze()
        self._worker.start()
        await super().startup([self._listener])
        # asyncio takes one number for the queue's length and for how many it accepts before any is counted.
        self._listener.listen(BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        for connection in list(self.server_state.connections):
            cast(Connection, connection).pass_time(_TICK_SECONDS, self._client_timeout)
        return await super().on_tick(counter)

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
