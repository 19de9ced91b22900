"""Digests of what the commands store: python stored_bits.py FOLDER

It runs them by the command line, so any release's `src` can be put on PYTHONPATH.
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch

import fp4rl
from fp4rl.cli import main

REWARD = "def varied(completion_ids):\n    return [float(sum(ids) % 7) for ids in completion_ids]\n"
WARM = "warmstart --data arithmetic:0-5 --batch-size 16 --steps"
PREPARE = "prepare --data arithmetic:0-5 --max-new-tokens 4 --batch-size 8 --distill-steps 3"
TRAIN = (
    "train --data arithmetic:0-5 --reward reward.py:varied --no-reward-process --prompts-per-step 4 --group-size 3 "
    "--max-new-tokens 4 --save-rollouts --save-every 2 --steps 3"
)
COMMANDS = {
    "start": f"{WARM} 25 --layers 2 --width 64 --lr 3e-3",
    "experts": f"{WARM} 4 --layers 2 --width 64 --experts 4 --decay-steps 2",
    "stochastic": f"{WARM} 3 --model start --recipe nvfp4-block --no-exact",
    "tuned": f"{WARM} 3 --model start --lora-rank 4",
    "prepared": f"{PREPARE} --model start --recipe nvfp4-hopper-fast",
    "prepared-experts": f"{PREPARE} --model experts --recipe nvfp4-hopper-kv4",
    "prepared-stochastic": f"{PREPARE} --model start --recipe nvfp4-block --no-exact",
    "prepared-adapter": f"{PREPARE} --model start --recipe nvfp4-hopper-w4a8 --lora-rank 4",
    "run": f"{TRAIN} --model prepared --recipe nvfp4-hopper-fast --lr 1e-3 --warmup-steps 2 --decay-steps 2",
    "run-lora": f"{TRAIN} --model prepared-adapter --recipe nvfp4-hopper-w4a8 --kl-weight 0.1",
    "run-static": f"{TRAIN} --model start --static-scales --lr 1e-3 --kl-weight 0.1 --eval-data arithmetic:0-3",
    "run-teacher": f"{TRAIN} --model start --teacher stochastic --lr 1e-3 --temperature 1.3 --resample-rounds 2",
    "run-noise": f"{TRAIN} --model start --sampler-noise 0.05 --optimizer sgd --lr 0.1 --calibrate-gate 1",
    "run-experts": f"{TRAIN} --model experts --recipe bf16 --sampler-recipe nvfp4 --routing-replay --mask-truncated",
    "run-stochastic": f"{TRAIN} --model start --recipe nvfp4-block --no-exact --updates-per-rollout 2 --lr 1e-3",
    "export": "export run --prompts 4 --max-new-tokens 4",
}


def restoring_flags(command, typed):
    """Those that the changelog gives for the defaults of 0.1."""
    has_adapters = "--lora-rank" in typed or "prepared-adapter" in typed
    first = {
        "warmstart": {"--recipe": "nvfp4"},
        "prepare": {"--recipe": "nvfp4", "--compensate": "never" if has_adapters else "auto"},
        "train": {"--recipe": "nvfp4", "--prepare": "none", "--lr": "1e-5" if has_adapters else "1e-6"}
        | {"--warmup-steps": "0", "--decay-steps": "0", "--reduction": "response"},
    }
    return [
        word for flag, value in first.get(command, {}).items() if flag not in typed for word in (flag, value)
    ]


def digest(path):
    if path.suffix == ".tensors":
        # The header's metadata has no fixed order.
        tensors = safetensors.torch.load_file(path)
        return hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()[:16]
    if path.suffix != ".jsonl":
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    # These describe how the work was done, and not its result.
    left_out = ("time_", "peak_", "tokens_per_pass")
    timeless = [{key: row[key] for key in row if not key.startswith(left_out)} for row in rows]
    return hashlib.sha256(json.dumps(timeless, sort_keys=True).encode()).hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.chdir(sys.argv[1])
    Path("reward.py").write_text(REWARD)
    if fp4rl.__version__ != "0.1.0":
        # 0.1 kept a distillation that raised the held-out KL, which on these tiny models is chance.
        mock.patch("fp4rl.preparation.Preparation._keep_or_undo_distillation", return_value=()).start()
    with contextlib.redirect_stdout(sys.stderr):
        for out, command in COMMANDS.items():
            name, *flags = command.split()
            restoring = [] if fp4rl.__version__ == "0.1.0" else restoring_flags(name, flags)
            assert main([name, *restoring, *flags, "--out", out, "--device", "cpu"]) == 0, command
    patterns = ("*.safetensors", "*.tensors", "*.jsonl", "fp4rl_static_scales.json", "fp4rl_recipe.json")
    found = {str(path): digest(path) for pattern in patterns for path in Path().rglob(pattern)}
    print(json.dumps({"source": fp4rl.__file__} | found))
