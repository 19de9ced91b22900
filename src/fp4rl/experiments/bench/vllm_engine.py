"""One vLLM engine, as a program of its own, so that nothing of it stays in the benchmark's process or on the card.

Its first line of input holds the arguments of vllm.LLM. Each further line is a rollout, which it answers with a line.
"""

import json
import os
import signal
import sys
import time
import traceback
from typing import Any

_COUNTERS = {
    "preemptions": "vllm:num_preemptions",
    "accepted_drafts": "vllm:spec_decode_num_accepted_tokens",
}


def _counts(engine: Any) -> dict[str, int]:
    metrics = engine.get_metrics()
    return {
        name: sum(metric.value for metric in metrics if metric.name == counter)
        for name, counter in _COUNTERS.items()
    }


def _rollout(engine: Any, prompts: list[list[int]], limits: list[int], stop_ids: list[int]) -> dict[str, Any]:
    from vllm import SamplingParams, __version__

    # No seeds, because vLLM then draws for each request in a call of its own.
    shared = {"temperature": 1.0, "logprobs": 0, "flat_logprobs": True, "detokenize": False}
    samplings = [
        SamplingParams(max_tokens=limit, ignore_eos=True, stop_token_ids=list(stop_ids), **shared)
        for limit in limits
    ]
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    before = _counts(engine)
    start = time.perf_counter()
    outputs = engine.generate(requests, samplings, use_tqdm=False)
    seconds = time.perf_counter() - start
    responses = [output.outputs[0] for output in outputs]
    return {
        "version": __version__,
        "seconds": seconds,
        "lengths": [len(response.token_ids) for response in responses],
        "logprob_counts": [len(response.logprobs) for response in responses],
    } | {name: count - before[name] for name, count in _counts(engine).items()}


def _serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    # vLLM logs to stdout.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from vllm import LLM

    engine = LLM(**json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        print(json.dumps(_rollout(engine, **json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    try:
        _serve()
    except Exception:
        traceback.print_exc()
    # The engine's core must not outlive a benchmark that was killed. Only a group that this process leads is ended.
    os.killpg(os.getpid(), signal.SIGKILL)
