"""vLLM's log-probs of given tokens. It runs this file in a child, whose Python may be another environment's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHON = os.environ.get("FP4RL_VLLM_PYTHON", sys.executable)
# Without an address, vLLM finds its own by aiming a socket at a public one.
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
# FlashInfer's sampler takes minutes to compile, and its other kernels would be asked of a server.
_OFFLINE |= {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}


def has_vllm():
    check = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"
    return subprocess.run([PYTHON, "-c", check], check=False, timeout=60).returncode == 0


def logprobs_in_vllm(folder, responses):
    """Of all the responses' tokens, in one flat list."""
    requests = [{"prompt": list(each.prompt_ids), "tokens": each.token_ids.tolist()} for each in responses]
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "requests.json"), Path(scratch, "logprobs.json")
        asked.write_text(json.dumps(requests))
        # -P keeps this folder's modules from hiding packages of the same name.
        command = [PYTHON, "-P", __file__, str(folder), str(asked), str(answered)]
        subprocess.run(command, env=os.environ | _OFFLINE, check=True, timeout=900)
        return json.loads(answered.read_text())


def _score(folder, asked, answered):
    from vllm import LLM, SamplingParams

    requests = json.loads(Path(asked).read_text())
    prompts = [{"prompt_token_ids": request["prompt"] + request["tokens"]} for request in requests]
    longest = max(len(prompt["prompt_token_ids"]) for prompt in prompts)
    # A cache of a given size, because other tests share the card and would upset vLLM's own measurement.
    memory = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.01, "max_num_seqs": 8}
    engine = LLM(folder, enforce_eager=True, language_model_only=True, max_model_len=longest + 1, **memory)
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False))
    logprobs = []
    for request, output in zip(requests, outputs, strict=True):
        scored = output.prompt_logprobs[len(request["prompt"]) :]
        logprobs += [entry[token].logprob for entry, token in zip(scored, request["tokens"], strict=True)]
    Path(answered).write_text(json.dumps(logprobs))


if __name__ == "__main__":
    _score(*sys.argv[1:])
