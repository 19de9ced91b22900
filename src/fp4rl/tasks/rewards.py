"""Rewards: the math grader, or a user's function with TRL's signature."""

import asyncio
import functools
import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from fp4rl.errors import UsageError, require, suggestion
from fp4rl.tasks.grading import Grade, judge, judge_strictly
from fp4rl.tasks.problem import Problem

GRADERS = ("math", "dapo")
NO_REWARD = "none"


class RewardError(UsageError):
    """A reward function failed, or returned something that is no reward."""


class Attempt(NamedTuple):
    problem: Problem
    text: str
    token_ids: list[int]
    finished: bool


@dataclass
class Rewards:
    values: list[float]
    """NaN where the function returned None."""
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    """Columns that the function logged, one entry a response."""

    @classmethod
    def joined(cls, parts: Sequence["Rewards"]) -> "Rewards":
        """Time-outs add up. Every other metric is a mean over responses."""
        metrics = {}
        for name in dict.fromkeys(name for part in parts for name in part.metrics):
            logged = [(part.metrics[name], len(part.values)) for part in parts if name in part.metrics]
            mean = sum(value * count for value, count in logged) / sum(count for _, count in logged)
            metrics[name] = sum(value for value, _ in logged) if name == "grader_timeouts" else mean
        extras = {
            name: [entry for part in parts for entry in part.extras.get(name, [None] * len(part.values))]
            for name in dict.fromkeys(name for part in parts for name in part.extras)
        }
        return cls([value for part in parts for value in part.values], metrics, extras)


Reward = Callable[[Sequence[Attempt], int, int], Rewards]
"""Takes the attempts, the steps done and the steps planned."""


def grade_attempt(attempt: Attempt, strict: bool = False) -> Grade:
    """A response that was cut off has no final answer: rewarding it would teach the model never to stop."""
    if not attempt.finished:
        return Grade("missing", None)
    if strict:
        return judge_strictly(attempt.text, attempt.problem.label)
    return judge(attempt.text, attempt.problem.label, unmarked=attempt.problem.answer_is_last_number)


def math_reward(attempts: Sequence[Attempt], step: int, steps: int, strict: bool = False) -> Rewards:
    verdicts = [grade_attempt(attempt, strict).verdict for attempt in attempts]
    counts = Counter(verdicts)
    missing = counts["missing"] / len(attempts)
    metrics = {"answer_missing_share": missing, "grader_timeouts": counts["timeout"]}
    return Rewards([float(verdict == "correct") for verdict in verdicts], metrics, {})


def _failure(error: BaseException) -> str:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")
    ]
    is_theirs = frames and frames[-1].filename != __file__
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if is_theirs else ""
    return f"{type(error).__name__}{where}: {error}"


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name

    def __call__(self, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = {}
        arguments = self._columns(attempts) | {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras.update({str(column): list(values)}),
        }
        try:
            returned = self.function(**self._accepted(arguments))
            if inspect.iscoroutine(returned):
                returned = asyncio.run(returned)
        except Exception as error:
            raise RewardError(
                f"the reward function {self.name} raised {_failure(error)}. Fix the function."
            ) from error
        metrics = {f"reward_{name}": sum(values) / len(values) for name, values in logged.items()}
        return Rewards(self._checked(returned, len(attempts)), metrics, extras)

    @staticmethod
    def _columns(attempts: Sequence[Attempt]) -> dict[str, Any]:
        """As in TRL, a conversation gets its completion as a message, and plain text gets plain text."""
        problems = [attempt.problem for attempt in attempts]
        names = dict.fromkeys(name for problem in problems for name in problem.columns)
        return (
            {"label": [problem.label for problem in problems]}
            | {name: [problem.columns.get(name) for problem in problems] for name in names}
            | {
                "prompts": [p.messages if p.is_chat else p.messages[-1]["content"] for p in problems],
                "completions": [
                    [{"role": "assistant", "content": a.text}] if a.problem.is_chat else a.text
                    for a in attempts
                ],
                "completion_ids": [attempt.token_ids for attempt in attempts],
            }
        )

    def _accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    def _checked(self, returned: Any, count: int) -> list[float]:
        rule = f"it must return a finite number, or None, for each of the {count} completions."
        try:
            values = [None if value is None else float(value) for value in returned]
        except (TypeError, ValueError):
            raise RewardError(
                f"the reward function {self.name} returned {returned!r:.80}, but {rule}"
            ) from None
        if len(values) != count:
            raise RewardError(f"the reward function {self.name} returned {len(values)} values, but {rule}")
        for index, value in enumerate(values):
            if value is not None and not math.isfinite(value):
                raise RewardError(
                    f"the reward function {self.name} returned {value} for completion {index}, but {rule}"
                )
        return [math.nan if value is None else value for value in values]


def _import(location: str) -> ModuleType:
    if not location.endswith(".py"):
        # A console script, unlike `python -m`, does not search the current folder.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"fp4rl_reward_{Path(location).stem}", location)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_reward(name: str) -> Reward:
    """`math`, `dapo`, `none`, `package.module:function` or `file.py:function`."""
    if name == NO_REWARD:
        return lambda attempts, *_: Rewards([math.nan] * len(attempts), {}, {})
    if name in GRADERS:
        return functools.partial(math_reward, strict=name == "dapo")
    location, _, attribute = name.rpartition(":")
    rule = "be math, dapo, none, package.module:function or file.py:function"
    require(bool(location and attribute), "reward", name, rule)
    try:
        module = _import(location)
    except Exception as error:
        raise UsageError(
            f"reward is {name!r}, but importing {location} raised {type(error).__name__}: {error}"
        ) from None
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UsageError(
            f"reward is {name!r}, but {location} has no such function.{suggestion(attribute, vars(module))}"
        )
    return FunctionReward(function, name)
