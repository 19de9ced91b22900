"""The rewards that need no code of the user's: the math grader, its strict form, and none."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fp4rl.tasks.grading.grader import Grade, judge, judge_strictly
from fp4rl.tasks.grading.symbolic import AT_ONCE
from fp4rl.tasks.rewards.attempts import Attempt, Reward, Rewards

GRADERS = ("math", "dapo")
NO_REWARD = "none"


def grade_attempt(attempt: Attempt, strict: bool = False) -> Grade:
    """A response that was cut off has no final answer: rewarding it would teach the model never to stop."""
    problem = attempt.problem
    if not attempt.finished:
        return Grade("missing", None)
    if strict:
        return judge_strictly(attempt.text, problem.label)
    # A prefill may hold the mark, but its numbers are not the model's.
    opening = "" if problem.answer_is_last_number else problem.prefill or ""
    text = opening + attempt.text
    if attempt.is_reasoning:
        text = "<think>" + text
    # A system turn, or a worked example before the question, says nothing of this answer's order.
    questions = [turn["content"] for turn in problem.messages if turn["role"] == "user"]
    question = questions[-1] if questions else ""
    grades = [
        judge(text, label, problem=question, unmarked=problem.answer_is_last_number)
        for label in (problem.label, *problem.also_right)
    ]
    return next((grade for grade in grades if grade.verdict == "correct"), grades[0])


def grade_attempts(attempts: Sequence[Attempt], strict: bool = False) -> list[Grade]:
    """Several at once, so that slow comparisons do not wait for each other."""
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return list(pool.map(functools.partial(grade_attempt, strict=strict), attempts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def math_reward(attempts: Sequence[Attempt], step: int, steps: int, strict: bool = False) -> Rewards:
    verdicts = [grade.verdict for grade in grade_attempts(attempts, strict)]
    counts = Counter(verdicts)
    missing = counts["missing"] / len(attempts)
    metrics = {"answer_missing_share": missing, "grader_timeouts": counts["timeout"]}
    return Rewards([float(verdict == "correct") for verdict in verdicts], metrics, {})


BUILT_IN: dict[str, Reward] = {
    "math": math_reward,
    "dapo": functools.partial(math_reward, strict=True),
    NO_REWARD: lambda attempts, *_: Rewards([math.nan] * len(attempts), {}, {}),
}
