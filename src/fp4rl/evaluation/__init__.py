"""Accuracy on sets of problems."""

from fp4rl.evaluation.accuracy import Evaluation, attempts_of, evaluate
from fp4rl.evaluation.suite import EvalConfig, Suite, mean_across_sets

__all__ = ["EvalConfig", "Evaluation", "Suite", "attempts_of", "evaluate", "mean_across_sets"]
