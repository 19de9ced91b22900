"""Losses and gap statistics, as pure functions. The gap is the learner's log-prob minus the sampler's."""

from fp4rl.objectives.advantages import group_advantages, overlong_penalty
from fp4rl.objectives.loss import loss_metrics, policy_loss, triage_loss
from fp4rl.objectives.settings import Correction, LossSettings, Reduction
from fp4rl.objectives.tokens import Tokens, Totals

__all__ = [
    "Correction",
    "LossSettings",
    "Reduction",
    "Tokens",
    "Totals",
    "group_advantages",
    "loss_metrics",
    "overlong_penalty",
    "policy_loss",
    "triage_loss",
]
