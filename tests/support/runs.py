import torch
from safetensors.torch import load_file

REWARDS = "tests.support.rewards"


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.policy.model.parameters()])


def stored(run):
    rows = [
        {k: v for k, v in row.items() if not k.startswith(("time", "peak"))}
        for row in run.rows("metrics.jsonl")
    ]
    tensors = load_file(run.model / "model.safetensors")
    return rows, list(run.rows("rollouts.jsonl")), {name: tensor.tolist() for name, tensor in tensors.items()}
