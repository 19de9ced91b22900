"""Who may use the server: its address, its key, and the Host and Origin of a request."""

import ipaddress
import secrets
from collections.abc import Mapping
from urllib.parse import urlsplit

from fp4rl.errors import UsageError
from fp4rl.serving.fields import ApiError
from fp4rl.serving.settings import ServerSettings


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_local(name: str) -> bool:
    """No name is looked up, since its owner could point it elsewhere afterwards."""
    address = _address(name)
    return name.lower() == "localhost" if address is None else address.is_loopback


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def require_safe_address(settings: ServerSettings) -> None:
    if not (_is_local(settings.host) or settings.api_key or settings.allow_no_key):
        raise UsageError(
            f"host is {settings.host!r}, so anyone who can reach this machine could use the model. "
            "Set a key in FP4RL_API_KEY, or add --allow-no-key."
        )


def require_known_host(headers: Mapping[str, str], settings: ServerSettings) -> None:
    """A web page can point its own name at this machine, but its browser still sends that name."""
    allowed = {name.lower() for name in (settings.host, *settings.allowed_hosts)}
    host = _host_name("//" + headers.get("host", ""))
    is_known = _is_local(host) or host in allowed
    if not _is_local(settings.host):
        # Other machines may know this one by any address or name. A page has no key.
        has_key_instead = bool(settings.api_key) and not settings.allowed_hosts
        is_known = is_known or _address(host) is not None or has_key_instead
    if not is_known:
        raise ApiError(403, f"the Host {host!r:.100} is not among the server's --allowed-hosts.")
    if "origin" in headers:
        origin = _host_name(headers["origin"])
        if not (_is_local(origin) or origin in allowed):
            raise ApiError(403, f"the Origin {origin!r:.100} is not among the server's --allowed-hosts.")


def require_key(headers: Mapping[str, str], settings: ServerSettings) -> None:
    if not settings.api_key:
        return
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), settings.api_key.encode()):
        raise ApiError(401, "the API key is missing or wrong.", code="invalid_api_key")
