"""The HTTP routes and their guards, run with the sampler's thread on a socket that is open already."""

import asyncio
import contextlib
import gc
import logging
import secrets
import socket
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Mapping

import pydantic_core
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from fp4rl.serving.answers import Json
from fp4rl.serving.protocol import ApiError, Body, ChatBody, CompletionBody
from fp4rl.serving.service import Service

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
# For clients that have stopped reading or sending. All others are answered at once.
_GRACE_SECONDS = 5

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


async def _read(request: Request, limit_mib: int) -> bytes:
    # A web page can post any other type to this machine without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the header Content-Type must be application/json.")
    raw = bytearray()
    try:
        async for part in request.stream():
            raw += part
            if len(raw) > limit_mib << 20:
                raise ApiError(413, f"the body is larger than {limit_mib} MiB, the server's --max-body-mib.")
    except ClientDisconnect:
        raise ApiError(400, "the body ends early.") from None
    return bytes(raw)


def _service(request: Request) -> Service:
    """FastAPI caches its routes' functions for good, so one that held the service would never free the model."""
    service: Service = request.app.state.service
    return service


def _build_app(service: Service) -> FastAPI:
    settings = service.settings
    card = {"id": settings.served_name, "object": "model", "created": int(time.time()), "owned_by": "fp4rl"}
    card["max_model_len"] = service.worker.sampler.model.config.max_positions

    async def require_key(request: Request) -> None:
        if not settings.api_key:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), settings.api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong.", code="invalid_api_key")

    async def exchange(kind: type[Body], request: Request) -> Response:
        body = kind.parse(await _read(request, settings.max_body_mib))
        return _Exchange(_service(request).answer(body), body.stream)

    app = FastAPI(openapi_url=None)
    app.state.service = service
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])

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
        config = uvicorn.Config(
            _build_app(service),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._worker = service.worker
        self._listener = listener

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
