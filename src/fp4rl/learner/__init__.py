"""Scoring packed sequences, with gradients."""

from fp4rl.learner.learner import Learner, LossFunction, Scores

__all__ = ["Learner", "LossFunction", "Scores"]
