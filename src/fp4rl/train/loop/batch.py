"""A rollout: its samples, and their padded tensors on the device."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp4rl.backends.layout import to_device
from fp4rl.response import Response
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.train.config import TrainConfig


@dataclass(frozen=True)
class Sample:
    response: Response
    text: str
    reward: float
    """Before any length penalty. NaN if the reward function gave None."""
    advantage: float
    extras: dict[str, Any] = field(default_factory=dict)
    attempt: Attempt | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """Each of several rewards, before its weight."""


class Batch:
    def __init__(
        self, responses: Sequence[Response], advantages: Tensor, config: TrainConfig, device: torch.device
    ) -> None:
        self.responses, self.config, self.device = responses, config, device
        lengths = np.array([response.sampled_count for response in responses])
        sampled = np.arange(lengths.max()) < lengths[:, None]
        logprobs = np.zeros(sampled.shape, dtype=np.float32)
        logprobs[sampled] = np.concatenate([r.sampler_logprobs[r.sampled] for r in responses])
        counted = np.array([response.finished or not config.mask_truncated for response in responses])
        has_signal = (advantages != 0).numpy() | bool(
            config.kl_weight or (config.teacher and config.teacher_weight)
        )
        self.has_gradient: list[bool] = (counted & has_signal).tolist()
        arrays = (logprobs, sampled, sampled & counted[:, None])
        self.sampler_logprobs, self.sampled, self.mask = (
            to_device(torch.from_numpy(a), device) for a in arrays
        )
        self.advantages = to_device(advantages, device)
        self.reference_logprobs: Tensor | None = None

    def own(self, indices: range) -> list[int]:
        """Those that this rank sampled."""
        return [index for index in indices if not self.responses[index].is_remote]

    def sampler_top_logprobs(self, rows: Tensor) -> Tensor:
        chosen = (self.responses[row] for row in rows.tolist())
        tops = [torch.from_numpy(np.asarray(response.top_logprobs)[response.sampled]) for response in chosen]
        return to_device(pad_sequence(tops, batch_first=True), self.device)

    def shares(self) -> list[range]:
        """Whole groups for each of the rollout's updates."""
        size, groups = self.config.group_size, -(-len(self.responses) // self.config.group_size)
        count = min(self.config.updates_per_rollout, groups)
        ends = [min(groups * part // count * size, len(self.responses)) for part in range(count + 1)]
        return [range(start, end) for start, end in itertools.pairwise(ends)]
