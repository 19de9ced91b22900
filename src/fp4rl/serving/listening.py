"""What can be settled before a model is loaded: the extra, and the port."""

import errno
import importlib.util
import ipaddress
import socket

from fp4rl.errors import UsageError

MISSING_EXTRA = "serving needs FastAPI and uvicorn. Install fp4rl with its `serve` extra."

_BACKLOG = 2048


def has_extra() -> bool:
    return all(importlib.util.find_spec(name) for name in ("fastapi", "uvicorn"))


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server runs wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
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


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
