"""A real llama-server on the loopback interface."""

import contextlib
import socket
import subprocess
import time

import requests

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "n_probs": 1, "return_tokens": True}


def _is_up(session, address):
    with contextlib.suppress(requests.ConnectionError):
        return session.get(f"{address}/health", timeout=10).ok
    return False


@contextlib.contextmanager
def serving(folder, *flags):
    """Yields a function that posts to the server of an export."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", folder / "model.gguf", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--threads", "1", "--parallel", "1", "--ctx-size", "512", *flags]
    address, log, session = f"http://127.0.0.1:{port}", folder / "server.log", requests.Session()
    # No proxy may stand between us and the server.
    session.trust_env = False

    def post(path, **body):
        reply = session.post(f"{address}/{path}", json=body, timeout=300)
        assert reply.ok, reply.text
        return reply.json()

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while not _is_up(session, address):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
                time.sleep(0.05)
            yield post
        finally:
            server.kill()
