"""Losses and gap statistics, as pure functions. The gap is the learner's log-prob minus the sampler's."""

from fp4rl.objectives.advantages import group_advantages, overlong_penalty
from fp4rl.objectives.loss import correction_weights, loss_metrics, policy_loss, triage_loss
from fp4rl.objectives.settings import Correction, LossSettings, Reduction
from fp4rl.objectives.statistics import GapStatistics, gap_statistics
from fp4rl.objectives.tokens import Tokens, Totals

__all__ = [
    "Correction",
    "GapStatistics",
    "LossSettings",
    "Reduction",
    "Tokens",
    "Totals",
    "correction_weights",
    "gap_statistics",
    "group_advantages",
    "loss_metrics",
    "overlong_penalty",
    "policy_loss",
    "triage_loss",
]
