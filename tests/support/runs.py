import torch
from safetensors.torch import load_file

REWARDS = "tests.support.rewards"


def weights(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.policy.model.parameters()])


def repeatable_metrics(run):
    """Without those that say how the work was done. Even on a CPU, drafts follow the timing of tools."""
    left_out = ("time_", "peak_", "tokens_per_pass")
    return [
        {name: value for name, value in row.items() if not name.startswith(left_out)}
        for row in run.rows("metrics.jsonl")
    ]


def stored(run):
    tensors = load_file(run.model / "model.safetensors")
    values = {name: tensor.tolist() for name, tensor in tensors.items()}
    return repeatable_metrics(run), list(run.rows("rollouts.jsonl")), values
