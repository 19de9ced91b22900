"""Accuracy on sets of problems."""

from fp4rl.evaluation.accuracy import Evaluation, attempts_of, evaluate
from fp4rl.evaluation.suite import EvalConfig, Suite, mean_across_sets
from fp4rl.old_paths import keep_old_paths

__all__ = ["EvalConfig", "Evaluation", "Suite", "attempts_of", "evaluate", "mean_across_sets"]
keep_old_paths(__name__)
