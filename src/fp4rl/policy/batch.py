"""Responses with their advantages, as padded tensors on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp4rl.backends.layout import to_device
from fp4rl.errors import UsageError
from fp4rl.objectives import Tokens
from fp4rl.objectives.triage import Ramp
from fp4rl.response import Response


class Batch:
    """Tensors are [responses, most sampled tokens]. Tokens outside a response's loss mask have no place in them."""

    def __init__(
        self,
        responses: Sequence[Response],
        advantages: Tensor,
        device: torch.device,
        counted: Sequence[bool] | None = None,
        length_limit: int | None = None,
    ) -> None:
        """A response that is not `counted` is scored, but left out of the loss and of its mean.

        `length_limit` is the default of the settings' reduction_length.
        """
        self.responses = responses
        self.length_limit = length_limit
        self.device = device
        lengths = np.array([response.sampled_count for response in responses])
        sampled = np.arange(lengths.max()) < lengths[:, None]
        logprobs = np.zeros(sampled.shape, dtype=np.float32)
        for row, response in zip(logprobs, responses, strict=True):
            if response.has_sampler_logprobs:
                row[: response.sampled_count] = response.sampler_logprobs[response.sampled]
        self.is_counted = np.ones(len(responses), np.bool_) if counted is None else np.array(counted)
        self.has_advantage = (advantages != 0).numpy()
        self.is_from_sampler = np.array([response.has_sampler_logprobs for response in responses])
        self.sampler_logprobs = to_device(torch.from_numpy(logprobs), device)
        self.sampled = to_device(torch.from_numpy(sampled), device)
        self.mask = to_device(torch.from_numpy(sampled & self.is_counted[:, None]), device)
        self.advantages = to_device(advantages, device)
        # The first pass over a batch sets these, and its later updates keep to them.
        self.old_logprobs: Tensor | None = None
        self.reference_logprobs: Tensor | None = None
        self.ramp: Ramp | None = None

    def __len__(self) -> int:
        return len(self.responses)

    def own(self, rows: range) -> list[int]:
        """Those that this rank sampled."""
        return [row for row in rows if not self.responses[row].is_remote]

    def scored_tokens(self) -> Tokens:
        """Every sampled token with the learner's log-prob of the first pass, counted in the loss or not."""
        assert self.old_logprobs is not None
        return Tokens.of(self.old_logprobs, self.sampler_logprobs, self.advantages, self.sampled)

    def tokens(self, rows: Tensor, logprobs: Tensor) -> Tokens:
        """Some responses as the loss sees them, given the learner's present log-probs for them."""
        place = (rows, slice(logprobs.shape[1]))
        sampler_logprobs = self.sampler_logprobs[place]
        if not self.is_from_sampler.all():
            is_from_sampler = to_device(torch.from_numpy(self.is_from_sampler), self.device)
            sampler_logprobs = sampler_logprobs.where(is_from_sampler[rows, None], logprobs)
        old_logprobs = None if self.old_logprobs is None else self.old_logprobs[place]
        return Tokens.of(logprobs, sampler_logprobs, self.advantages[rows], self.mask[place], old_logprobs)

    def sampler_top_logprobs(self, rows: Tensor) -> Tensor:
        chosen = (self.responses[row] for row in rows.tolist())
        tops = [torch.from_numpy(np.asarray(response.top_logprobs)[response.sampled]) for response in chosen]
        return to_device(pad_sequence(tops, batch_first=True), self.device)


def checked_advantages(advantages: Any, count: int) -> Tensor:
    """FP32 [count] on the host, from a list, an array or a tensor, which may be [groups, group size]."""
    try:
        values = torch.as_tensor(advantages, dtype=torch.float32, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"advantages is {advantages!r:.60}, but must hold a number for each response."
        ) from None
    if values.dim() not in (1, 2) or values.numel() != count:
        raise UsageError(
            f"advantages has shape {tuple(values.shape)}, but must hold one number for each of the {count} responses."
        )
    if not values.isfinite().all():
        raise UsageError("advantages holds NaN or infinity. Give 0 to a response that has no reward.")
    return values.flatten()
