"""Host, Origin and public addresses. Foreign names appear only in headers and settings, and none is ever bound."""

import pytest

from fp4rl.errors import UsageError
from fp4rl.serving.access import require_known_host
from fp4rl.serving.fields import ApiError
from fp4rl.serving.settings import ServerSettings
from tests.support.commands import status

PUBLIC = {"host": "0.0.0.0"}


@pytest.mark.parametrize(
    "headers", [{"Host": "other.example:80"}, {"Origin": "http://other.example"}, {"Origin": "null"}]
)
def test_a_foreign_host_or_origin_is_refused_on_every_route(served, headers):
    for method, path in (("GET", "/health"), ("GET", "/v1/models"), ("POST", "/v1/completions")):
        answer = served.http.request(method, path, headers=headers, json={"prompt": "a"})
        assert answer.status_code == 403 and "--allowed-hosts" in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "headers", "is_allowed"),
    [
        ({}, {"host": "LocalHost:8000", "origin": "http://127.0.0.1:3000"}, True),
        ({}, {"host": "[::1]:8000"}, True),
        ({}, {"host": "localhost.other.example"}, False),
        ({}, {"host": "127.0.0.1.other.example"}, False),
        ({}, {"host": "192.0.2.1"}, False),
        ({}, {"host": "[::1"}, False),
        ({}, {}, False),
        (
            {"allowed_hosts": ("Proxy.example",)},
            {"host": "proxy.example", "origin": "https://proxy.example"},
            True,
        ),
        (PUBLIC, {"host": "192.0.2.1:8000"}, True),
        (PUBLIC, {"host": "192.0.2.1:8000", "origin": "http://192.0.2.2"}, False),
        (PUBLIC, {"host": "other.example"}, False),
        (PUBLIC | {"api_key": "k"}, {"host": "other.example"}, True),
        (PUBLIC | {"api_key": "k"}, {"host": "other.example", "origin": "http://other.example"}, False),
        (PUBLIC | {"api_key": "k", "allowed_hosts": ("proxy.example",)}, {"host": "other.example"}, False),
    ],
)
def test_which_hosts_are_known(settings, headers, is_allowed):
    if is_allowed:
        assert require_known_host(headers, ServerSettings(**settings)) is None
    else:
        with pytest.raises(ApiError):
            require_known_host(headers, ServerSettings(**settings))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "other.example"])
def test_a_public_address_needs_a_key_or_a_flag_before_anything_listens(monkeypatch, capsys, host):
    def listen(*_):
        raise UsageError("it would listen")

    def said(*flags):
        assert status("serve", "--model", "/absent", "--host", host, *flags) == 2
        return capsys.readouterr().err

    pytest.importorskip("fastapi")
    monkeypatch.setattr("fp4rl.cli.serve.listen", listen)
    monkeypatch.delenv("FP4RL_API_KEY", raising=False)
    assert "FP4RL_API_KEY, or add --allow-no-key" in said()
    assert "it would listen" in said("--allow-no-key")
    monkeypatch.setenv("FP4RL_API_KEY", "k")
    assert "it would listen" in said()
