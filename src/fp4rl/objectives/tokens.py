"""A batch of tokens as the losses see it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.errors import UsageError

REPAIR_SEGMENT = 128


def segment_sums(values: Tensor, length: int) -> Tensor:
    """Sums of [B, T] over runs of `length` positions, a short last one included."""
    segments = -(-values.shape[1] // length)
    return F.pad(values, (0, -values.shape[1] % length)).view(len(values), segments, length).sum(-1)


def segment_means(values: Tensor, mask: Tensor, length: int) -> Tensor:
    return segment_sums(values, length) / segment_sums(mask, length).clamp(min=1)


@dataclass(frozen=True)
class Tokens:
    """[B, T] each, except `advantages` [B, 1]. Masked places hold zeros, whatever was there."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    """The learner before this rollout's first update, detached."""
    advantages: Tensor
    mask: Tensor

    @classmethod
    def of(
        cls,
        logprobs: Tensor,
        sampler_logprobs: Tensor,
        advantages: Tensor,
        mask: Tensor,
        old_logprobs: Tensor | None = None,
    ) -> "Tokens":
        old_logprobs = logprobs if old_logprobs is None else old_logprobs
        if logprobs.dim() != 2:
            raise UsageError(f"logprobs has shape {tuple(logprobs.shape)}, but must be [responses, tokens].")
        alike = {"sampler_logprobs": sampler_logprobs, "mask": mask, "old_logprobs": old_logprobs}
        for name, tensor in (alike | {"advantages": advantages}).items():
            wanted = logprobs.shape if name in alike else logprobs.shape[:1]
            if tensor.shape != wanted:
                raise UsageError(f"{name} has shape {tuple(tensor.shape)}, but must have {tuple(wanted)}.")
        dtype = torch.promote_types(logprobs.dtype, torch.float32)
        mask = mask.bool()
        sides = (logprobs, sampler_logprobs.detach(), old_logprobs.detach())
        live, sampled, old = (torch.where(mask, side.to(dtype), 0) for side in sides)
        return cls(live, sampled, old, advantages.detach().to(dtype)[:, None], mask)

    @property
    def gap(self) -> Tensor:
        """Detached, from the learner before the update."""
        return self.old_logprobs - self.sampler_logprobs

    def require_finite(self) -> None:
        for name in ("sampler_logprobs", "logprobs", "old_logprobs", "advantages"):
            faults = (~getattr(self, name).isfinite()).nonzero()
            if len(faults):
                response, position = faults[0].tolist()
                raise UsageError(
                    f"{name} holds {len(faults)} NaN or infinite values that are not masked, the first at response "
                    f"{response}, position {position}. Mask them, or skip the step."
                )


class Totals(NamedTuple):
    """The denominators of a whole optimizer update, which its micro-batches and ranks all share."""

    responses: Tensor
    tokens: Tensor
    repair_segments: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> "Totals":
        """Only responses and segments that hold a valid token count."""
        mask = mask.bool()
        return cls(mask.any(1).sum(), mask.sum(), (segment_sums(mask, REPAIR_SEGMENT) > 0).sum())
