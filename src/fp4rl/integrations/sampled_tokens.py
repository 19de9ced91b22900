"""Another trainer's padded batch as our losses see it."""

import torch
from torch import Tensor

from fp4rl.errors import UsageError


def sampled_first(mask: Tensor, *values: Tensor) -> list[Tensor]:
    """The mask and each [B, T], with every row's unmasked tokens moved to its front.

    TRIAGE's segments then count sampled tokens alone, as in our own trainer, whatever tools wrote between them.
    """
    order = torch.argsort(mask.bool().byte(), dim=1, descending=True, stable=True)
    return [tensor.gather(1, order) for tensor in (mask.bool(), *values)]


def require_one_advantage_each(advantages: Tensor, mask: Tensor, estimator: str) -> None:
    """For [B, T] whose sampled tokens come first. `estimator` names the trainer's setting."""
    if ((advantages != advantages[:, :1]) & mask & advantages.isfinite()).any():
        raise UsageError(
            "the tokens of a response have different advantages, but fp4rl's losses judge whole responses. "
            f"{estimator} must give each response one, as grpo does, and no option may add a term for each token."
        )
