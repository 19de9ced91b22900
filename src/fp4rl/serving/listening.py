"""What can be settled before a model is loaded: the extra, the port, and the number of connections."""

import errno
import importlib.util
import resource
import socket

from fp4rl.errors import UsageError, require

MISSING_EXTRA = "serving needs FastAPI and uvicorn. Install fp4rl with its `serve` extra."

BACKLOG = 2048
_CONNECTIONS = 1024
# For the process itself, and for connections that are accepted but not yet counted.
_SPARE_FILES = 192


def has_extra() -> bool:
    return all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn"))


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server runs wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UsageError(f"port {port} on {host} is in use. Choose another with --port.") from None
        raise UsageError(f"cannot listen on port {port} of {host!r}: {error}") from None
    # Connections inherit this. asyncio sets it only on sockets of its own, and without it chunks wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def reserve_connections(wanted: int | None) -> int:
    """Raises the limit on open files as far as needed and allowed. Returns how many connections may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = (wanted or _CONNECTIONS) + _SPARE_FILES
    if hard != resource.RLIM_INFINITY:
        needed = (wanted or 1) + _SPARE_FILES
        rule = f"be at least {needed}. Raise it, or lower --max-connections"
        require(hard >= needed, "the limit on open files (ulimit -n)", hard, rule)
        files = min(files, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files - _SPARE_FILES
