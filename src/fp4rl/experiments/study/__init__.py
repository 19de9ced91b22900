"""Arms × seeds from one warm start, and their comparison."""

from fp4rl.experiments.study.plan import Plan, read_plan
from fp4rl.experiments.study.running import Study

__all__ = ["Plan", "Study", "read_plan"]
