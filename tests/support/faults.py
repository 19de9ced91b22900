"""Files of log-probs from a real model without exact mode: healthy ones, and ones with a fault planted.

Making them takes minutes on a CPU, so a recording is kept. To renew it: python -m tests.support.faults
"""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fp4rl.backends import get_backend
from fp4rl.chat import Tokenizer
from fp4rl.learner import Learner
from fp4rl.models import find_model, load_model
from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The thresholds were set on seeds 1 to 3.
FRESH_SEED = 101
PRECISIONS = {"bf16": "bf16", "nvfp4": "w4a4"}
RECORDING = Path(__file__).parents[1] / "fixtures" / "planted-faults.json.xz"
QUESTIONS = [
    "A farmer has {} cows and buys {} more. How many has he now?",
    "Explain how to multiply {} by {}.",
    "A train goes {} miles in {} hours. What is its speed?",
    "Tell a story about {} cats and {} dogs.",
]


def _rows(responses, learner, **fields):
    scored = learner.run(responses).logprobs
    return [
        {
            "learner_logprobs": scored[index, : len(response)].tolist(),
            "sampler_logprobs": response.sampler_logprobs.tolist(),
            "advantage": (-1.0) ** index,
            "token_ids": response.token_ids.tolist(),
        }
        | fields
        for index, response in enumerate(responses)
    ]


def _edited(rows, edit):
    return [row | {"learner_logprobs": edit(row["learner_logprobs"])} for row in rows]


def _move_the_learner_alone(model, distance):
    """One step along the last gradient stands for the many that a broken sync misses."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= distance * parameter.grad.sign()
    model.sync()


def planted_files(recipe, seed=FRESH_SEED, name=MODEL, responses=16, tokens=40):
    """Rows by "kind of fault" or "kind of fault: how"."""
    cpu, generator = torch.device("cpu"), np.random.default_rng(seed)
    model = load_model(name, recipe, cpu, get_backend("reference", cpu, exact=False))
    tokenizer = Tokenizer.load(find_model(name))
    chats = [[{"role": "user", "content": text.format(*generator.integers(2, 99, 2))}] for text in QUESTIONS]
    requests = group_requests(tokenizer.encode_prompts(chats), responses // len(chats), seed, 1)
    sampler, learner = Sampler(model, responses), Learner(model)

    def sampled(**settings):
        return sampler.generate(requests, Sampling(tokens, tokenizer.stop_ids, **settings))

    plain = sampled()
    healthy = _rows(plain, learner, step=1)
    # The first token is predicted from a prompt that lacks its last token, a common template fault.
    cut = _rows(
        [Response(r.prompt_ids[:-1], r.token_ids[:1], r.sampler_logprobs[:1]) for r in plain],
        learner,
    )
    files = {
        "healthy": healthy,
        "shifted: late": _edited(healthy, lambda values: [0.0, *values[:-1]]),
        "shifted: early": _edited(healthy, lambda values: [*values[1:], 0.0]),
        "temperature: sampler": _rows(sampled(temperature=0.7), learner),
        "temperature: learner": _rows(plain, Learner(model, temperature=0.7)),
        "top_p": _rows([replace(r, cutoffs=None) for r in sampled(top_p=0.9)], learner),
        "first_token": [
            row | {"learner_logprobs": first["learner_logprobs"] + row["learner_logprobs"][1:]}
            for row, first in zip(healthy, cut, strict=True)
        ],
        "last_token": _edited(healthy, lambda values: [*values[:-1], values[-1] - 3]),
        "outliers": _edited(healthy, lambda values: [v - 9 * (at == 7) for at, v in enumerate(values)]),
        "stale: by version": [row | {"step": 5, "weight_version": 0} for row in healthy],
    }
    learner.run(plain[:4], lambda indices, logprobs: ((-1.0) ** indices[:, None] * logprobs).sum())
    if recipe == "bf16":
        # W4A4's own gap would hide this one.
        _move_the_learner_alone(model, 1e-4)
        files["stale: slightly"] = healthy + _rows(plain, learner, step=9)
    _move_the_learner_alone(model, 1e-3)
    moved = _rows(plain, learner, step=9)
    return files | {"stale: by growth": healthy + moved, "stale: one step": moved}


def recorded_files(recipe):
    return json.loads(lzma.decompress(RECORDING.read_bytes()))[recipe]


if __name__ == "__main__":
    by_recipe = {recipe: planted_files(recipe) for recipe in PRECISIONS}
    RECORDING.write_bytes(lzma.compress(json.dumps(by_recipe).encode()))
