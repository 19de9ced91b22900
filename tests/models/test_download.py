"""The hub's real client, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api

from fp4rl.errors import UsageError
from fp4rl.models import LoRA, find_model, load_model, locate, save_model
from fp4rl.models.files import download
from tests.support.models import CPU

NAME = "owner/model"
COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.is_silent:
            hub.closing.wait()
            return
        path = self.path.partition("?")[0]
        if NAME not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            self.list_files(unquote(path.partition("/revision/")[2]) or "main")
        elif hub.is_gated:
            self.reply(401, {"X-Error-Code": "GatedRepo", "X-Request-Id": "Root=1"})
        else:
            *_, revision, name = map(unquote, path.split("/"))
            body = hub.files[name]
            commit = COMMITS.get(revision, revision)
            self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def list_files(self, revision):
        if revision not in COMMITS:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
            return
        listing = {"id": NAME, "siblings": [{"rfilename": name} for name in self.server.files]}
        self.reply(200, {}, json.dumps(listing).encode())

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in tiny_model.iterdir() if path.is_file()}
    server.requests = 0
    server.is_silent = False
    server.is_gated = False
    server.closing = threading.Event()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_a_silent_hub_is_waited_for_once_and_the_cache_stands_in(hub, monkeypatch):
    folder = find_model(NAME)
    hub.is_silent = True
    before = hub.requests
    monkeypatch.setattr(download, "_PATIENCE_SECONDS", 0.1)
    with pytest.warns(UserWarning, match="cached copy of owner/model.*timed out"):
        assert find_model(NAME) == find_model(NAME) == folder
    assert hub.requests <= before + 1


def test_a_silent_hub_is_an_error_without_a_cached_copy(hub, monkeypatch):
    hub.is_silent = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with pytest.raises(UsageError, match="did not serve it: timed out"):
        find_model(NAME)


def test_a_refusal_gives_its_reason(hub):
    with pytest.raises(UsageError, match="no such model, or it is private"):
        find_model("owner/other")
    with pytest.raises(UsageError, match="no such revision"):
        find_model(f"{NAME}@v9")
    hub.is_gated = True
    with pytest.raises(UsageError, match=r"gated.*access.*hf auth login"):
        find_model(NAME)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_offline_a_cache_that_lacks_weights_says_so(hub, monkeypatch, is_sharded):
    if is_sharded:
        shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
        hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    folder = find_model(NAME, weights=False)
    if is_sharded:
        (folder / "model-1.safetensors").touch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_model(NAME, weights=False) == folder
    with pytest.raises(UsageError, match=r"HF_HUB_OFFLINE is set.*cache lacks weights"):
        find_model(NAME)


def test_an_adapter_keeps_the_revision_of_its_base(hub, tmp_path):
    source = locate(f"{NAME}@refs/pr/1")
    save_model(load_model(source, "bf16", CPU, lora=LoRA(2)), source.load_tokenizer(), tmp_path / "adapter")
    stated = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (stated["base_model_name_or_path"], stated["revision"]) == (NAME, "refs/pr/1")
    assert locate(tmp_path / "adapter").base.name == COMMITS["refs/pr/1"]
    (tmp_path / "adapter/fp4rl_adapter.json").unlink()
    assert locate(tmp_path / "adapter").base.name == COMMITS["refs/pr/1"]


def test_an_adapter_on_the_hub_is_never_left_out_in_silence(hub):
    hub.files["adapter_config.json"] = b"{}"
    with pytest.warns(UserWarning, match="the model alone is used"):
        assert locate(NAME).adapter is None
    del hub.files["config.json"]
    with pytest.raises(UsageError, match="it is an adapter"):
        locate(NAME)
