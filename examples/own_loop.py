"""GRPO in a loop of your own: a tiny model learns one-digit addition in W4A8. It needs no network and no GPU."""

import random
import tempfile

import torch

from fp4rl import Policy
from fp4rl.objectives import group_advantages
from fp4rl.tasks import grade, load_problems
from fp4rl.train import WarmStart, WarmStartConfig

DATA = "arithmetic:0-4"
RECIPE = "nvfp4-hopper-w4a8"
GROUP_SIZE = 8

# RL needs a model that is sometimes right. With one of your own, this is Policy(folder or hub id, recipe=RECIPE).
with tempfile.TemporaryDirectory() as start:
    tiny = WarmStartConfig(data=DATA, out=start, recipe=RECIPE, layers=2, width=64, lr=3e-3, steps=40)
    list(WarmStart(tiny).run())
    policy = Policy(start, recipe=RECIPE)

problems = load_problems(DATA)
random.seed(0)
for step in range(1, 81):
    batch = random.sample(problems, 16)
    prompts = [problem.messages for problem in batch]
    responses = policy.sample(prompts, n=GROUP_SIZE, max_new_tokens=4, seed=step)

    labels = [problem.label for problem in batch for _ in range(GROUP_SIZE)]
    right = [grade(response.text, label) for response, label in zip(responses, labels, strict=True)]
    rewards = torch.tensor(right, dtype=torch.float32).view(-1, GROUP_SIZE)

    metrics = policy.forward_backward(responses, group_advantages(rewards), loss="triage")
    policy.optim_step(lr=1e-3)
    print(f"step {step:3}  reward {rewards.mean():.3f}  gap {metrics['gap_max_abs']:g}")
