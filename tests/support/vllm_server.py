"""`vllm serve` on this machine's loopback address, as a sampler that fp4rl's evaluation can use."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request

import numpy as np

from fp4rl.processes.tree import kill_tree
from fp4rl.response import Response
from tests.support.vllm_scores import PYTHON, vllm_environment

MODEL_NAME = "trained"
SECONDS_TO_START = 900


class RemoteSampler:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up(self):
        with contextlib.suppress(urllib.error.URLError), self.opener.open(f"{self.url}/health"):
            return True
        return False

    def generate(self, requests, sampling, progress=None):
        body = {
            "model": MODEL_NAME,
            "prompt": [request.prompt_ids for request in requests],
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "return_token_ids": True,
        }
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with self.opener.open(post) as reply:
            choices = sorted(json.load(reply)["choices"], key=lambda choice: choice["index"])
        return [
            Response(
                request.prompt_ids, np.array(each["token_ids"]), finished=each["finish_reason"] == "stop"
            )
            for request, each in zip(requests, choices, strict=True)
        ]


def _model_arguments(export):
    """As docs/export.md gives them."""
    if (export / "adapter").is_dir():
        return [export / "base", "--enable-lora", "--lora-modules", f"{MODEL_NAME}={export / 'adapter'}"]
    return [export, "--served-model-name", MODEL_NAME]


@contextlib.contextmanager
def served_by_vllm(export, longest_sequence, cache_bytes):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = {
        "host": "127.0.0.1",
        "port": port,
        "max-model-len": longest_sequence,
        # Otherwise the model's own top-p would apply.
        "generation-config": "vllm",
        # A cache of a given size, because other tests share the card and would upset vLLM's own measurement.
        "kv-cache-memory-bytes": cache_bytes,
        "gpu-memory-utilization": 0.01,
        # Graphs without torch.compile, which takes a minute or more at each start.
        "compilation-config": json.dumps({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}),
    }
    command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", *_model_arguments(export)]
    command += [f"--{name}={value}" for name, value in options.items()]
    sampler = RemoteSampler(port)
    deadline = time.monotonic() + SECONDS_TO_START
    # One request holds a whole evaluation, and vLLM refuses over 1,024 prompts by default.
    environment = vllm_environment() | {"VLLM_MAX_COMPLETION_PROMPTS": str(1 << 20)}
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            while not sampler.is_up():
                assert server.poll() is None and time.monotonic() < deadline, "vLLM did not start"
                time.sleep(0.5)
            yield sampler
        finally:
            kill_tree(server.pid)
