"""Limits, departing clients and a failing sampler."""

import gc
import json
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.waiting import eventually

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ENDLESS = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}
JSON = {"Content-Type": "application/json"}


def complete(served, **fields):
    return served.client.completions.create(
        **{"model": "tiny", "prompt": [5, 6], "max_tokens": 6, "seed": 0} | fields
    )


def post(served, body):
    return served.http.post("/v1/completions", json=body)


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic open-sesame", b"Bearer \xe9"])
def test_the_api_needs_the_key(served, header):
    for method, path in (("GET", "models"), ("POST", "completions"), ("POST", "chat/completions")):
        answer = served.http.request(method, f"/v1/{path}", headers={"Authorization": header})
        assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("path", "content", "headers", "status"),
    [
        ("completions", b"{", JSON, 400),
        ("completions", b"[]", JSON, 400),
        ("completions", b"[" * 10_000, JSON, 400),
        ("completions", b'{"prompt": "\xff"}', JSON, 400),
        ("completions", rb'{"prompt": "\ud800"}', JSON, 400),
        ("completions", b'{"prompt": "a", "temperature": NaN}', JSON, 400),
        ("completions", b'{"prompt": "a", "model": "other"}', JSON, 404),
        ("completions", b'{"prompt": "a"}', {"Content-Type": "text/plain"}, 415),
        ("completions", b" " * (2**20 + 1), JSON, 413),
        ("completions", [b" " * 2**19] * 3, JSON, 413),
        ("embeddings", b"{}", JSON, 404),
        ("models", b"{}", JSON, 405),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_malformed_request_is_answered_in_openais_form(served, path, content, headers, status):
    answer = served.http.post(f"/v1/{path}", content=content, headers=headers)
    assert answer.status_code == status and set(answer.json()["error"]) == {
        "message",
        "type",
        "param",
        "code",
    }


def test_a_full_queue_refuses_until_there_is_room(served, gate):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(complete, served, n=15, max_tokens=1)
        eventually(lambda: served.service.responses == 15)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            complete(served, n=2)
        gate.open()
        assert len(first.result().choices) == 15
    assert len(complete(served, n=2).choices) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_cache_and_its_place_in_the_queue(served, gate, stream):
    body = json.dumps(ENDLESS | {"n": 8, "stream": stream})
    key = served.http.headers["Authorization"]
    headers = f"Host: localhost\r\nAuthorization: {key}\r\nContent-Type: application/json"
    with socket.create_connection(served.address) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        gate.release()
        eventually(lambda: served.sampler.cache.held_bytes)
    eventually(lambda: not served.service.responses)
    # One more step at most, so the responses cannot have ended by themselves.
    gate.release()
    eventually(lambda: not served.sampler.busy and not served.sampler.cache.held_bytes)


def test_a_stop_text_frees_its_choice_while_the_others_go_on(served):
    fields = ENDLESS | {"n": 2, "seed": 3}
    # Too long for the second choice to meet by chance.
    fields["stop"] = post(served, fields | {"max_tokens": 16}).json()["choices"][0]["text"][:12]
    with served.http.stream("POST", "/v1/completions", json=fields | {"stream": True}) as answer:
        lines = answer.iter_lines()
        next(line for line in lines if '"finish_reason":"stop"' in line)
        eventually(lambda: len(served.sampler._scheduler.sequences) == 1)


def test_a_request_that_breaks_the_sampler_fails_alone(served, gate, caplog):
    def poisoned(_, arguments):
        if arguments[0].tolist()[:3] == [9, 9, 9]:
            raise RuntimeError("private words")

    with served.model.register_forward_pre_hook(poisoned), ThreadPoolExecutor() as pool:
        gate.release()
        innocent = complete(served, stream=True)
        texts = [next(innocent).choices[0].text]
        guilty = pool.submit(post, served, {"prompt": [9] * 4})
        eventually(
            lambda: (
                len(served.sampler._scheduler.sequences) == 2 or not served.service.worker._commands.empty()
            )
        )
        gate.open()
        assert guilty.result().status_code == 500 and "private" not in guilty.result().text
        texts += [chunk.choices[0].text for chunk in innocent]
    assert "".join(texts) == complete(served).choices[0].text and "private words" in caplog.text
    assert served.http.get("/health").status_code == 200


def test_a_sampler_that_keeps_failing_ends_streams_and_shows_in_health_until_it_recovers(served):
    def broken(*_):
        raise RuntimeError

    stream = complete(served, stream=True, extra_body=ENDLESS)
    next(stream)
    with served.model.register_forward_pre_hook(broken):
        with pytest.raises(openai.APIError, match="failed with RuntimeError"):
            list(stream)
        with pytest.raises(openai.InternalServerError):
            complete(served, stream=True)
        assert served.http.get("/health").status_code == 503 and not served.sampler.busy
    assert complete(served).choices and served.http.get("/health").status_code == 200


def test_a_servers_own_stop_text_a_small_cache_and_shutting_down(served, start):
    fields = {"prompt": [5, 6], "max_tokens": 36, "ignore_eos": True, "n": 3, "seed": 0, "logprobs": 0}
    chat = {"messages": [{"role": "user", "content": "a"}], "seed": 0, "max_tokens": 8}

    def said(server, **more):
        return server.http.post("/v1/chat/completions", json=chat | more).json()["choices"][0]["message"][
            "content"
        ]

    text = said(served)
    with start(cache_tokens=96, stop=(text[1:4],)) as small:
        assert said(small) == text[:4] != said(small, stop=[]) == text
        assert post(small, fields).json()["choices"] == post(served, fields).json()["choices"]
        assert small.sampler.preemptions
        refused = post(small, ENDLESS | {"stream": True})
        assert refused.status_code == 400 and "cache_tokens" in refused.json()["error"]["message"]
        stream = complete(small, stream=True, extra_body=ENDLESS | {"max_tokens": 80, "n": 1000})
        next(stream)
        small.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_a_stopped_server_frees_its_model(start):
    with start() as served:
        assert complete(served).choices and served.http.get("/health").status_code == 200
        model = weakref.ref(served.model)
    del served
    gc.collect()
    assert model() is None
