"""Scoring packed sequences, with gradients."""

from fp4rl.errors import require_supported_system
from fp4rl.learner.learner import Learner, LossFunction, Scores
from fp4rl.learner.memory import RecomputeChoice
from fp4rl.learner.teacher import Recording, Teacher

__all__ = ["Learner", "LossFunction", "RecomputeChoice", "Recording", "Scores", "Teacher"]
require_supported_system()
