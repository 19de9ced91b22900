"""The loss's settings."""

from dataclasses import dataclass
from typing import Literal, get_args

from fp4rl.errors import require, require_at_least, require_choice

Correction = Literal["triage", "tis", "none"]
Reduction = Literal["response", "token"]


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    correction: Correction = "triage"
    """How the loss treats the gap between learner and sampler."""
    reduction: Reduction = "response"
    """`response` averages each response's tokens and then the responses; `token` is DAPO's mean over all tokens."""
    clip_low: float = 0.2
    """The PPO ratio is clipped below 1 - clip_low."""
    clip_high: float = 0.28
    """The PPO ratio is clipped above 1 + clip_high."""
    tis_cap: float = 2.0
    """The largest weight that `tis` and `triage` give a token."""
    gate: bool = True
    """TRIAGE's gate, which damps risky segments of bad responses."""
    repair_weight: float = 0.015
    """The weight of TRIAGE's repair term. 0 switches it off."""

    def __post_init__(self) -> None:
        require_choice("correction", self.correction, get_args(Correction))
        require_choice("reduction", self.reduction, get_args(Reduction))
        require(0 <= self.clip_low <= 1, "clip_low", self.clip_low, "be from 0 to 1")
        require_at_least(self, 0, "clip_high", "repair_weight")
        require_at_least(self, 1, "tis_cap")
