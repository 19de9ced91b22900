"""From rewards to advantages."""

import torch
from torch import Tensor

_EPSILON = 1e-6


def group_advantages(rewards: Tensor, scale: bool = True) -> Tensor:
    """(reward - group mean) / (sample standard deviation + 1e-6) for [groups, group size].

    Without `scale` there is no division, as in Dr. GRPO. NaN stands for "no reward": that response gets 0 and
    stays out of its group's statistics.
    """
    known = ~rewards.isnan()
    # Measured from the group's best, equal rewards are exact zeros and leave no rounding noise to amplify.
    best = rewards.masked_fill(~known, -torch.inf).amax(-1, keepdim=True)
    offsets = torch.where(known, rewards.double() - best, 0)
    count = known.sum(-1, keepdim=True)
    centered = torch.where(known, offsets - offsets.sum(-1, keepdim=True) / count.clamp(min=1), 0)
    if scale:
        centered /= (centered.square().sum(-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt() + _EPSILON
    return centered.float()


def overlong_penalty(lengths: Tensor, limit: int) -> Tensor:
    """DAPO's length penalty: 0 up to four fifths of `limit`, then falling linearly to -1."""
    return ((limit - lengths) / (limit / 5) - 1).clamp(-1, 0)
