"""Rewards by name: the math grader, users' functions, and sums of them."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from fp4rl.errors import UsageError, require, suggestion
from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.grading.grader import Grade, judge, judge_strictly
from fp4rl.tasks.grading.symbolic import AT_ONCE
from fp4rl.tasks.prompts import PromptSettings
from fp4rl.tasks.rewards.attempts import Attempt, Reward, Rewards
from fp4rl.tasks.rewards.functions import ENVIRONMENTS, SHIPPED, load_functions
from fp4rl.tasks.rewards.process import RewardProcess
from fp4rl.tasks.user_code import Importer, can_leave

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
        rule = "be math, dapo, gym, none, package.module:function or file.py:function"
        require(name in SHIPPED or all(name.rpartition(":")), "reward", name, rule)
    return own


def load_reward(name: str) -> Reward:
    """`math`, `dapo`, `none`, `package.module:function` or `file.py:function`, to be called in this process."""
    return load_functions([name])[0] if _functions_among([name]) else _BUILT_IN[name]


def mean_of_known(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def _computed_already(place: int, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
    """An environment whose process was lost gives None."""
    return Rewards.joined([a.scores[place] if a.scores else Rewards([math.nan], {}, {}) for a in attempts])


class RewardSum:
    """As in TRL, a reward that gives None adds nothing, and a response for which all do has no reward."""

    def __init__(
        self,
        reward: str | Sequence[str],
        in_own_process: bool = True,
        seconds: float = 600.0,
        notify: Callable[[str], None] = print,
        importer: Importer | None = None,
    ) -> None:
        self.names = reward_names(reward)
        self.functions = own = _functions_among(self.names)
        self.weights: Sequence[float] = ()
        """One for each of `names`. Those at the end that have none count once."""
        self._process = (
            RewardProcess(own, seconds) if own and in_own_process and can_leave(own, notify) else None
        )
        calls: list[Reward]
        if self._process:
            calls = [functools.partial(self._process.call, index) for index in range(len(own))]
            self._columns, self._read_environments = self._process.columns, self._process.read_environments
        else:
            functions = load_functions(own, importer=importer)
            calls, self._columns = [*functions], [function.columns for function in functions]
            self._read_environments = [function.reads_environments for function in functions]
        self._parts = [_BUILT_IN.get(name) or calls.pop(0) for name in self.names]
        self._has_environment = False

    @property
    def is_graded(self) -> bool:
        return any(name in GRADERS for name in self.names)

    @property
    def replaces_grader(self) -> bool:
        return len(self.names) > 1 or self.names[0] not in _BUILT_IN

    @property
    def environment_readers(self) -> tuple[str, ...]:
        return tuple(itertools.compress(self.functions, self._read_environments))

    def use_environment(self, name: str | None, replaces_others: bool) -> None:
        """Its readers' rewards then come with the attempts, and so does its own if that has a `name`."""
        places = [at for at, reward in enumerate(self.names) if reward not in _BUILT_IN]
        for count, at in enumerate(itertools.compress(places, self._read_environments)):
            self._parts[at] = functools.partial(_computed_already, count)
        if name:
            kept = slice(0 if replaces_others else None)
            own = functools.partial(_computed_already, len(self.environment_readers))
            self.names, self._parts = (*self.names[kept], f"environment:{name}"), [*self._parts[kept], own]
        self._has_environment = True

    def load(self, settings: PromptSettings, source: str, notify: Callable[[str], None]) -> DataSet:
        """Problems that these rewards can judge."""
        is_own = bool(self.functions) or self._has_environment
        data = settings.load(source, self.is_graded, notify, is_own, self._has_environment)
        present = (
            dict.fromkeys(name for problem in data.problems for name in problem.columns) if is_own else {}
        )
        present |= dict.fromkeys([ENVIRONMENTS] * self._has_environment)
        for name, columns in zip(self.functions, self._columns, strict=True):
            if missing := next((column for column in columns if column not in present), None):
                known = ["prompts", "completions", "completion_ids", "label", *present]
                cause = (
                    "there is no --environment" if missing == ENVIRONMENTS else f"{source} has no such column"
                )
                raise UsageError(
                    f"reward is {name!r}, but its parameter {missing} cannot be filled: {cause}."
                    f"{suggestion(missing, known)} It is called with the keywords {', '.join(known):.400}."
                )
        return data

    def __call__(self, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        parts = [part(attempts, step, steps) for part in self._parts]
        if len(parts) == 1 and not self.weights:
            return parts[0]
        weights = [*self.weights, *[1.0] * len(parts)]
        rows = (
            [weight * value for weight, value in zip(weights, row, strict=False) if not math.isnan(value)]
            for row in zip(*(p.values for p in parts), strict=True)
        )
        total, seen = Rewards([sum(row) if row else math.nan for row in rows], {}, {}), Counter[str]()
        for name, part in zip(self.names, parts, strict=True):
            seen[short := name.rpartition(":")[2]] += 1
            title = short + f"_{seen[short]}" * (seen[short] > 1)
            total.metrics |= part.metrics | {f"rewards/{title}": mean_of_known(part.values)}
            total.extras |= part.extras
            total.parts[title] = part.values
        return total

    def close(self) -> None:
        """Ends the functions' process. Another call starts a new one."""
        if self._process:
            self._process.close()
