"""The `serve` row's clients: a script, so that they share no GIL with the server, and start without torch.

It reads the server's address and key and the requests from stdin, and writes the seconds and the replies to stdout.
"""

import functools
import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_STREAMING = {"stream": True, "return_token_ids": True, "logprobs": 0}


def _ask(host: str, port: int, key: str, body: dict[str, Any]) -> tuple[list[int], list[float]]:
    connection = http.client.HTTPConnection(host, port)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    connection.request("POST", "/v1/completions", json.dumps(body | _STREAMING), headers)
    response = connection.getresponse()
    ids = []
    logprobs = []
    if response.status != 200:
        raise RuntimeError(response.read().decode())
    for line in response:
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            ids += chunk["choices"][0]["token_ids"]
            logprobs += chunk["choices"][0]["logprobs"]["token_logprobs"]
    connection.close()
    return ids, logprobs


def main() -> None:
    plan = json.load(sys.stdin)
    (host, port), start = plan["address"], time.perf_counter()
    with ThreadPoolExecutor(len(plan["bodies"])) as pool:
        replies = list(pool.map(functools.partial(_ask, host, port, plan["key"]), plan["bodies"]))
    json.dump({"seconds": time.perf_counter() - start, "replies": replies}, sys.stdout)


if __name__ == "__main__":
    main()
