"""One client cannot hurt the others. Every server here is the test's own, on loopback."""

import contextlib
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4rl.chat import Tokenizer
from fp4rl.serving.lengths import BoundedTokenizer, OverlongPromptError
from tests.serving.conftest import KEY
from tests.support.chat import chatml_tokenizer
from tests.support.waiting import eventually

httpx = pytest.importorskip("httpx")

SMALL = {"prompt": [5, 6], "max_tokens": 2}
ENDLESS = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}
LONG_TEXT = "The quick brown fox, 12 times. " * 30_000


def head(length):
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


def whole(body):
    raw = json.dumps(body).encode()
    return head(len(raw)) + raw


def connect(address, sent=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(address)
    with contextlib.suppress(ConnectionError):
        client.sendall(sent)
    return client


def is_closed(client):
    with contextlib.suppress(ConnectionError):
        return client.recv(1) == b""
    return True


@pytest.fixture(scope="module")
def impatient(start):
    with start(client_timeout=1, max_request_responses=64, max_request_tokens=260_000) as served:
        yield served


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("completions", {"prompt": LONG_TEXT}),
        ("completions", {"prompt": ["a" * 5000] * 16}),
        ("chat/completions", {"messages": [{"role": "user", "content": LONG_TEXT}]}),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 500}] * 1000}),
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": "a"}],
                "tools": [{"type": "function", "function": {"name": "f", "description": LONG_TEXT}}],
            },
        ),
    ],
    ids=["text", "several texts", "message", "many messages", "tool"],
)
def test_an_overlong_prompt_is_refused_without_being_tokenized(served, monkeypatch, path, fields):
    sizes, encode = [], Tokenizer.encode

    def counted(tokenizer, texts, *more):
        sizes.extend(map(len, texts))
        return encode(tokenizer, texts, *more)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    answer = served.http.post(f"/v1/{path}", json=fields)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(sizes) < 20_000


def test_a_long_text_that_just_fits_keeps_its_ids():
    tokenizer = chatml_tokenizer()
    text = "<|im_start|>" * 4000
    assert BoundedTokenizer(tokenizer, 4000).encode([text]) == tokenizer.encode([text])
    with pytest.raises(OverlongPromptError):
        BoundedTokenizer(tokenizer, 3000).encode([text])


def test_special_tokens_as_text_leave_the_shared_tokenizer_as_it_was():
    tokenizer = chatml_tokenizer()
    (as_text,) = BoundedTokenizer(tokenizer, 100).encode(["<|im_end|>"], special_tokens=False)
    assert len(as_text) > 1 and len(tokenizer.inner.backend_tokenizer.encode("<|im_end|>").ids) == 1


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"n": 65}, "--max-request-responses"),
        ({"prompt": ["a"] * 33, "n": 2}, "--max-request-responses"),
        ({"prompt": [5] * 90, "n": 64, "max_tokens": 4000}, "--max-request-tokens"),
    ],
)
def test_one_request_may_hold_only_so_much(impatient, fields, flag):
    answer = impatient.http.post("/v1/completions", json=SMALL | fields)
    assert answer.status_code == 400 and flag in answer.text


def test_a_request_that_fills_the_batch_makes_room_and_keeps_its_reply(served, gate):
    large = {"prompt": [5, 6], "max_tokens": 12, "ignore_eos": True, "n": 8, "seed": 0, "logprobs": 1}
    with ThreadPoolExecutor() as pool:
        first = pool.submit(served.http.post, "/v1/completions", json=large)
        gate.release(2)
        eventually(lambda: served.sampler.so_far(min(served.service.worker._running, default=-1), 1))
        second = pool.submit(served.http.post, "/v1/completions", json=SMALL)
        eventually(lambda: served.service.responses == 9)
        eventually(lambda: len(served.service.worker._jobs) == 2 or served.service.worker._commands.qsize())
        gate.release(3)
        assert second.result(60).status_code == 200 and not first.done()
        gate.open()
    alone = served.http.post("/v1/completions", json=large)
    assert first.result().json()["choices"] == alone.json()["choices"]


def test_clients_that_stop_sending_are_dropped(impatient):
    parts = (b"", b"POST /v1/comp", head(200_000) + b" " * 100_000)
    for client in [connect(impatient.address, part) for part in parts]:
        with client:
            assert is_closed(client)
    eventually(lambda: not impatient.server.config.app.state.intake.held_bytes)


def test_a_byte_now_and_then_does_not_keep_a_connection(impatient):
    def is_refused():
        with contextlib.suppress(ConnectionError):
            return not client.send(b" ")
        return True

    with connect(impatient.address, head(1_000_000)) as client:
        eventually(is_refused)


def test_an_unread_stream_is_dropped_and_a_client_that_waits_for_the_server_is_not(impatient):
    connections = impatient.server.server_state.connections
    unread = whole(ENDLESS | {"n": 32, "stream": True, "logprobs": 0})
    with connect(impatient.address, unread), connect(impatient.address, whole(ENDLESS)) as patient:
        eventually(lambda: impatient.service.responses == 33)
        # Otherwise the system would take megabytes first.
        for connection in list(connections):
            connection.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
            )
        eventually(lambda: impatient.service.responses == 1)
        assert patient.getsockname() in [connection.client for connection in list(connections)]
    eventually(lambda: not impatient.sampler.busy)


def test_half_sent_bodies_share_a_bound_and_small_requests_pass(served):
    intake = served.server.config.app.state.intake
    with contextlib.ExitStack() as held:
        for _ in range(4):
            held.enter_context(connect(served.address, head(2**20) + b" " * (2**20 - 1)))
        eventually(lambda: intake.held_bytes == 4 * (2**20 - 1))
        large = SMALL | {"user": "a" * 100_000}
        assert served.http.post("/v1/completions", json=large).status_code == 429
        assert served.http.post("/v1/completions", json=SMALL).status_code == 200
    eventually(lambda: not intake.held_bytes)
    assert served.http.post("/v1/completions", json=large).status_code == 200


def test_a_new_connection_displaces_an_idle_one_but_none_that_is_being_answered(start):
    with start(max_connections=2) as served, connect(served.address, whole(ENDLESS)):
        eventually(lambda: served.service.responses == 1)
        with connect(served.address) as idle, connect(served.address, whole(ENDLESS)):
            assert is_closed(idle)
            eventually(lambda: served.service.responses == 2)
            with connect(served.address) as third:
                assert is_closed(third) and served.service.responses == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
def test_the_real_command_outlasts_bad_clients_under_caps_on_memory_files_and_time(folder):
    from fp4rl.serving.listening import reserve_connections

    reserve_connections(1500)
    capped = 'ulimit -n 1024 && ulimit -d 1500000 && ulimit -t 240 && exec "$@"'
    command = [sys.executable, "-m", "fp4rl", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    command += ["--client-timeout", "5"]
    with (
        subprocess.Popen(["sh", "-c", capped, "sh", *command], stderr=subprocess.PIPE, text=True) as server,
        contextlib.ExitStack() as held,
    ):
        held.callback(server.kill)
        port = next(found[1] for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
        address = ("127.0.0.1", int(port))

        def status(body, path="completions"):
            url = f"http://127.0.0.1:{port}/v1/{path}"
            return httpx.post(url, json=body, trust_env=False, timeout=60).status_code

        assert status({"prompt": LONG_TEXT * 16}) == 400
        assert status({"messages": [{}] * 3_000_000}, "chat/completions") == 400
        assert status({"prompt": "a", "stop_token_ids": [-1] * 3_000_000}) == 400
        assert status(SMALL | {"n": 4352}) == 400
        unread = whole(ENDLESS | {"n": 1024, "stream": True, "logprobs": 0})
        half_sent = head(16 << 20) + b" " * (15 << 20)
        for sent, count in ((b"", 1100), (half_sent, 60), (unread, 1)):
            for _ in range(count):
                held.enter_context(connect(address, sent))
            assert status(SMALL) == 200
        health = f"http://127.0.0.1:{port}/health"
        eventually(lambda: not httpx.get(health, trust_env=False, timeout=60).json()["responses"])
        server.kill()
        assert server.stderr.read() == ""
