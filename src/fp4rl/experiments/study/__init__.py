"""Arms × seeds from one warm start, and their comparison."""

from fp4rl.experiments.study.plan import StudyPlan, read_plan
from fp4rl.experiments.study.running import Study

__all__ = ["Study", "StudyPlan", "read_plan"]
