"""Accuracy on sets of problems."""

from fp4rl.evaluation.accuracy import Evaluation, attempts_of, evaluate

__all__ = ["Evaluation", "attempts_of", "evaluate"]
