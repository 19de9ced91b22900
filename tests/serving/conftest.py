"""One random model and one server for all of these tests."""

import contextlib
import threading
from types import SimpleNamespace

import pytest

from fp4rl.models import save_model
from fp4rl.serving.listening import listen, url_of
from fp4rl.serving.service import Service
from fp4rl.serving.settings import ServerSettings
from tests.support.chat import chatml_tokenizer
from tests.support.models import random_decoder
from tests.support.waiting import eventually

KEY = "open-sesame"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Nearly every token is one byte, so replies are full of control codes and broken characters."""
    path = tmp_path_factory.mktemp("served")
    model = random_decoder("nvfp4-hopper", num_hidden_layers=1, max_position_embeddings=4096)
    save_model(model, chatml_tokenizer(), path)
    return path


@pytest.fixture(scope="session")
def start(folder):
    openai, server = pytest.importorskip("openai"), pytest.importorskip("fp4rl.serving.server")
    httpx = pytest.importorskip("httpx")

    @contextlib.contextmanager
    def start(**changes):
        settings = ServerSettings(
            **{"model": str(folder), "name": "tiny", "device": "cpu", "api_key": KEY} | changes
        )
        model, tokenizer = settings.load()
        service = Service(model, tokenizer, settings)
        with listen("127.0.0.1", 0) as listener:
            url, running = url_of(listener), server.Server(service, listener)
            with (
                running.in_background(),
                httpx.Client(
                    base_url=url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False, timeout=120
                ) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120) as client,
            ):
                yield SimpleNamespace(
                    client=client,
                    http=http,
                    address=listener.getsockname(),
                    server=running,
                    service=service,
                    sampler=service.worker.sampler,
                    model=model,
                    tokenizer=tokenizer,
                )

    return start


@pytest.fixture(scope="session")
def shared_server(start):
    with start(max_batch=6, max_queue=10, max_body_mib=1, top_logprobs=3, max_new_tokens=12) as served:
        yield served


@pytest.fixture
def served(shared_server):
    eventually(lambda: not shared_server.sampler.busy and not shared_server.service.responses)
    return shared_server


@pytest.fixture
def gate(served, monkeypatch):
    """Each release() lets the server's sampler take a step, and open() lets it run."""
    permits, step, is_open = threading.Semaphore(0), served.sampler.step, threading.Event()

    def gated():
        if not is_open.is_set():
            permits.acquire()
        return step()

    def open_gate():
        is_open.set()
        permits.release()

    monkeypatch.setattr(served.sampler, "step", gated)
    yield SimpleNamespace(release=permits.release, open=open_gate)
    open_gate()
