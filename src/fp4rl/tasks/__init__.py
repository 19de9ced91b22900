"""Problems, prompts, grading and rewards."""

from fp4rl.tasks.data.loading import DataSet, load_data, load_problems
from fp4rl.tasks.grading.grader import Grade, Verdict, grade, judge
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import Prompt, PromptSettings, load_prompts
from fp4rl.tasks.rewards.attempts import Reward, RewardError
from fp4rl.tasks.rewards.weighted_sum import RewardSum

__all__ = [
    "DataSet",
    "Grade",
    "Problem",
    "Prompt",
    "PromptSettings",
    "Reward",
    "RewardError",
    "RewardSum",
    "Verdict",
    "grade",
    "judge",
    "load_data",
    "load_problems",
    "load_prompts",
]
