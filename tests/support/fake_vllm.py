"""Stands in for the module `vllm` in the benchmark's engine processes, and notes what it is asked."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

__version__ = "0.0"
SamplingParams = SimpleNamespace
FREE_LENGTH = 4
"""Where a response ends if it may."""


class LLM:
    def __init__(self, **arguments):
        print("A line of the log, which is no reply")
        if arguments["speculative_config"] and arguments["speculative_config"]["method"] == "suffix":
            raise RuntimeError("this variant does not start")
        self.notes = {
            "arguments": arguments,
            "environment": dict(os.environ),
            "pid": os.getpid(),
            "calls": [],
        }
        self.notes["config"] = json.loads(Path(arguments["model"], "config.json").read_text())

    def get_metrics(self):
        return [SimpleNamespace(name="vllm:num_preemptions", value=7)]

    def generate(self, requests, samplings, use_tqdm):
        self.notes["calls"].append({"requests": requests, "samplings": list(map(vars, samplings))})
        folder = Path(os.environ["VLLM_CACHE_ROOT"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.notes['arguments']['load_format']}.json").write_text(json.dumps(self.notes))
        lengths = [FREE_LENGTH if sampling.stop_token_ids else sampling.max_tokens for sampling in samplings]
        responses = [SimpleNamespace(token_ids=[3] * length, logprobs=[-1.0] * length) for length in lengths]
        return [SimpleNamespace(outputs=[response]) for response in responses]
