"""From rewards to advantages."""

from typing import Literal, get_args

import torch
from torch import Tensor

from fp4rl.errors import require_choice

Baseline = Literal["mean", "leave-one-out"]

_EPSILON = 1e-6


def group_advantages(rewards: Tensor, scale: bool = True, baseline: Baseline = "mean") -> Tensor:
    """(reward - group mean) / (sample standard deviation + 1e-6) for [groups, group size].

    Without `scale` there is no division, as in Dr. GRPO. `leave-one-out` subtracts the mean of the group's other
    rewards, as RLOO does. NaN stands for "no reward": that response gets 0 and stays out of its group's statistics.
    """
    require_choice("baseline", baseline, get_args(Baseline))
    known = ~rewards.isnan()
    # Measured from the group's best, equal rewards are exact zeros and leave no rounding noise to amplify.
    best = rewards.masked_fill(~known, -torch.inf).amax(-1, keepdim=True)
    offsets = torch.where(known, rewards.double() - best, 0)
    count = known.sum(-1, keepdim=True)
    centered = torch.where(known, offsets - offsets.sum(-1, keepdim=True) / count.clamp(min=1), 0)
    if scale:
        centered /= (centered.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt() + _EPSILON
    if baseline == "leave-one-out":
        centered *= count.double() / (count - 1).clamp(min=1)
    return centered.float()


def overlong_penalty(lengths: Tensor, limit: int) -> Tensor:
    """DAPO's length penalty: 0 up to four fifths of `limit`, then falling linearly to -1."""
    return ((limit - lengths) / (limit / 5) - 1).clamp(-1, 0)
