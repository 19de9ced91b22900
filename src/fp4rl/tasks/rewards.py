"""Rewards by name: the math grader, users' functions, and sums of them."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fp4rl.errors import UsageError, require, suggestion
from fp4rl.tasks.attempts import Attempt as Attempt
from fp4rl.tasks.attempts import Reward as Reward
from fp4rl.tasks.attempts import RewardError as RewardError
from fp4rl.tasks.attempts import Rewards as Rewards
from fp4rl.tasks.function_reward import FunctionReward as FunctionReward
from fp4rl.tasks.function_reward import load_functions
from fp4rl.tasks.grading import Grade, judge, judge_strictly
from fp4rl.tasks.loading import DataSet
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings
from fp4rl.tasks.reward_process import RewardProcess
from fp4rl.tasks.symbolic import AT_ONCE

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
    text = "<think>" * attempt.is_reasoning + opening + attempt.text
    grades = [
        judge(text, label, unmarked=problem.answer_is_last_number)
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


_BUILT_IN: dict[str, Reward] = {
    "math": math_reward,
    "dapo": functools.partial(math_reward, strict=True),
    NO_REWARD: lambda attempts, *_: Rewards([math.nan] * len(attempts), {}, {}),
}


def reward_names(reward: str | Sequence[str]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else tuple(reward)


def _functions_among(names: Sequence[str]) -> list[str]:
    require(
        bool(names) and (NO_REWARD not in names or len(names) == 1),
        "reward",
        names,
        "be rewards, or none alone",
    )
    own = [name for name in names if name not in _BUILT_IN]
    for name in own:
        rule = "be math, dapo, none, package.module:function or file.py:function"
        require(all(name.rpartition(":")), "reward", name, rule)
    return own


def load_reward(name: str) -> Reward:
    """`math`, `dapo`, `none`, `package.module:function` or `file.py:function`, to be called in this process."""
    return load_functions([name])[0] if _functions_among([name]) else _BUILT_IN[name]


def _exists_only_here(name: str) -> bool:
    """Another process cannot import the running script, or a module that was made in memory."""
    location = name.rpartition(":")[0]
    module = sys.modules.get(location)
    return location == "__main__" or (module is not None and not getattr(module.__spec__, "origin", None))


def mean_of_known(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


class RewardSum:
    """As in TRL, a reward that gives None adds nothing, and a response for which all do has no reward."""

    def __init__(
        self,
        reward: str | Sequence[str],
        in_own_process: bool = True,
        seconds: float = 600.0,
        notify: Callable[[str], None] = print,
    ) -> None:
        self.names = reward_names(reward)
        self.functions = own = _functions_among(self.names)
        self.is_graded = any(name in GRADERS for name in self.names)
        if in_own_process and (local := next(filter(_exists_only_here, own), None)):
            notify(
                f"{local} cannot be imported by another process, so it runs in this one, and may not be stoppable."
            )
            in_own_process = False
        self._process = RewardProcess(own, seconds) if own and in_own_process else None
        calls: list[Reward]
        if self._process:
            calls = [functools.partial(self._process.call, index) for index in range(len(own))]
            self._columns = self._process.columns
        else:
            functions = load_functions(own)
            calls, self._columns = [*functions], [function.columns for function in functions]
        self._parts = [_BUILT_IN.get(name) or calls.pop(0) for name in self.names]

    @property
    def replaces_grader(self) -> bool:
        return bool(self.functions) or len(self.names) > 1

    def load(self, settings: PromptSettings, source: str, notify: Callable[[str], None]) -> DataSet:
        """Problems that these rewards can judge."""
        data = settings.load(source, self.is_graded, notify, has_own_reward=bool(self.functions))
        self._require_columns(data.problems, source)
        return data

    def _require_columns(self, problems: Sequence[Problem], source: str) -> None:
        present = (
            dict.fromkeys(name for problem in problems for name in problem.columns) if self.functions else {}
        )
        for name, columns in zip(self.functions, self._columns, strict=True):
            if missing := next((column for column in columns if column not in present), None):
                known = ["prompts", "completions", "completion_ids", "label", *present]
                raise UsageError(
                    f"reward is {name!r}, but its parameter {missing} cannot be filled: {source} has no such column."
                    f"{suggestion(missing, known)} It is called with the keywords {', '.join(known):.400}."
                )

    def __call__(self, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        parts = [part(attempts, step, steps) for part in self._parts]
        if len(parts) == 1:
            return parts[0]
        rows = (
            [value for value in row if not math.isnan(value)]
            for row in zip(*(p.values for p in parts), strict=True)
        )
        total, seen = Rewards([sum(row) if row else math.nan for row in rows], {}, {}), Counter[str]()
        for name, part in zip(self.names, parts, strict=True):
            seen[short := name.rpartition(":")[2]] += 1
            title = f"rewards/{short}" + f"_{seen[short]}" * (seen[short] > 1)
            total.metrics |= part.metrics | {title: mean_of_known(part.values)}
            total.extras |= part.extras
        return total

    def close(self) -> None:
        """Ends the functions' process. Another call starts a new one."""
        if self._process:
            self._process.close()
