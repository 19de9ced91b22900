"""What the sampler hands to the learner."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Response:
    prompt_ids: tuple[int, ...]
    token_ids: NDArray[np.int64]
    """The sampled ids, with the EOS that ended them. They are never re-tokenized."""
    sampler_logprobs: NDArray[np.float32]
    finished: bool = True
    """Whether an EOS or a stop text ended it, rather than the length limit."""
    weight_version: int = 0
    routes: NDArray[np.int16] | None = None
    """The sampler's experts for every input position, prompt included: [positions, expert layers, top_k]."""
    top_ids: NDArray[np.int32] | None = None
    """The sampler's likeliest tokens at each sampled position, [tokens, count]."""
    top_logprobs: NDArray[np.float32] | None = None
    is_remote: bool = False
    """Whether another rank sampled it, and so is the one to learn from it."""
    loss_mask: NDArray[np.bool_] | None = None
    """In a dialogue, False for the tokens that were inserted between turns. Their log-probs are 0."""

    @property
    def sampled(self) -> NDArray[np.bool_]:
        return np.ones(len(self), np.bool_) if self.loss_mask is None else self.loss_mask

    @property
    def sampled_count(self) -> int:
        return len(self) if self.loss_mask is None else int(self.loss_mask.sum())

    def __len__(self) -> int:
        return len(self.token_ids)
