"""vLLM's log-probs of given tokens. It runs this file in a child, whose Python may be another environment's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = os.environ.get("FP4RL_VLLM_PYTHON", sys.executable)


def skip_without_vllm():
    # The child's environment may lack pytest and fp4rl, so both are imported late.
    import pytest

    check = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    if subprocess.run([PYTHON, "-c", check], check=False, timeout=60).returncode:
        pytest.skip("needs vLLM, in this environment or in that of FP4RL_VLLM_PYTHON")


def vllm_environment():
    from fp4rl.experiments.bench.vllm_variants import STAY_LOCAL

    # FlashInfer's sampler takes minutes to compile.
    return os.environ | STAY_LOCAL | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}


def logprobs_in_vllm(folder, responses):
    """Of all the responses' tokens, in one flat list."""
    requests = [{"prompt": list(each.prompt_ids), "tokens": each.token_ids.tolist()} for each in responses]
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "requests.json"), Path(scratch, "logprobs.json")
        asked.write_text(json.dumps(requests))
        # -P keeps this folder's modules from hiding packages of the same name.
        command = [PYTHON, "-P", __file__, str(folder), str(asked), str(answered)]
        child = subprocess.run(command, env=vllm_environment(), check=False, timeout=900)
        # vLLM sometimes aborts as its interpreter exits, with its work done.
        if not (child.returncode == -signal.SIGABRT and answered.exists()):
            child.check_returncode()
        return json.loads(answered.read_text())


def _score(folder, asked, answered):
    from vllm import LLM, SamplingParams

    requests = json.loads(Path(asked).read_text())
    prompts = [{"prompt_token_ids": request["prompt"] + request["tokens"]} for request in requests]
    longest = max(len(prompt["prompt_token_ids"]) for prompt in prompts)
    # A cache of a given size, because other tests share the card and would upset vLLM's own measurement.
    memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.01, "max_num_seqs": 8}
    little_to_compile = {"enforce_eager": True, "gdn_prefill_backend": "triton"}
    engine = LLM(folder, language_model_only=True, max_model_len=longest + 1, **memory, **little_to_compile)
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    logprobs = []
    for request, output in zip(requests, outputs, strict=True):
        scored = output.prompt_logprobs[len(request["prompt"]) :]
        logprobs += [entry[token].logprob for entry, token in zip(scored, request["tokens"], strict=True)]
    Path(answered).write_text(json.dumps(logprobs))


if __name__ == "__main__":
    _score(*sys.argv[1:])
