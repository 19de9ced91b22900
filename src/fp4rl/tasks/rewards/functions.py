"""Calling a user's function, with TRL's signature or verl's, and checking what it returns."""

import asyncio
import contextlib
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.rewards.attempts import Attempt, RewardError, Rewards
from fp4rl.tasks.user_code import Importer, as_json, failure

ENVIRONMENTS = "environments"
SHIPPED = {"gym": "fp4rl.tasks.data.gym:gym"}
_GIVEN = ("prompts", "completions", "completion_ids", "label", "trainer_state", "log_metric", "log_extra")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


def _label(problem: Problem) -> Any:
    return problem.label if problem.structured_label is None else problem.structured_label


async def _gathered(results: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*results))


class FunctionReward:
    def __init__(
        self, function: Callable[..., Any], name: str, run: Callable[[Any], Any] = asyncio.run
    ) -> None:
        """`run` runs a coroutine."""
        self.function, self.name, self._run = function, name, run
        try:
            self._parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            raise UsageError(
                f"reward is {name!r}, but its signature cannot be read. Wrap it in a function."
            ) from None
        self._is_verls = "solution_str" in self._parameters
        given = _VERL if self._is_verls else _GIVEN
        needed = [
            p
            for p in self._parameters.values()
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self.columns = [p.name for p in needed if p.name not in given]
        """Those that the data must have."""
        unfillable = [p.name for p in needed if p.kind is p.POSITIONAL_ONLY] + self.columns * self._is_verls
        # TRL's rewards often take them out of **kwargs.
        constants = getattr(getattr(function, "__code__", None), "co_consts", ())
        self.reads_environments = ENVIRONMENTS in self._parameters or ENVIRONMENTS in constants
        if unfillable:
            raise UsageError(
                f"reward is {name!r}, but its parameter {unfillable[0]} cannot be filled. It is called with the "
                f"keywords {', '.join(given)}."
            )

    def __call__(self, attempts: Sequence[Attempt], step: int, steps: int, **others: Any) -> Rewards:
        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = {}
        hooks = others | {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: extras.update({str(column): as_json(list(values))}),
        }
        try:
            # It may change folder, and the run's paths may be relative.
            with contextlib.chdir(Path.cwd()):
                returned = self._each(attempts, logged) if self._is_verls else self._all(attempts, hooks)
        except (Exception, SystemExit, GeneratorExit, asyncio.CancelledError) as error:
            raise RewardError(
                f"the reward function {self.name} raised {failure(error)}. Fix the function."
            ) from error
        metrics = {f"reward_{name}": sum(values) / len(values) for name, values in logged.items()}
        return Rewards(self._checked(returned, len(attempts)), metrics, extras)

    def _call(self, arguments: dict[str, Any]) -> Any:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        return self.function(
            **{name: v for name, v in arguments.items() if takes_all or name in self._parameters}
        )

    def _all(self, attempts: Sequence[Attempt], hooks: dict[str, Any]) -> Any:
        """As in TRL, a conversation gets its completion as a message, and plain text gets plain text.

        A dialogue gets all of its messages.
        """
        problems = [attempt.problem for attempt in attempts]
        names = dict.fromkeys([*self.columns, *(name for problem in problems for name in problem.columns)])
        arguments = (
            {"label": list(map(_label, problems))}
            | {name: [problem.columns.get(name) for problem in problems] for name in names}
            | {
                "prompts": [problem.prompt for problem in problems],
                "completions": [a.messages if a.turns or a.problem.is_chat else a.text for a in attempts],
                "completion_ids": [attempt.token_ids for attempt in attempts],
            }
        )
        returned = self._call(arguments | hooks)
        returned = self._run(returned) if inspect.iscoroutine(returned) else returned
        # A generator's code runs only now.
        return list(returned) if hasattr(returned, "__next__") else returned

    def _each(self, attempts: Sequence[Attempt], logged: dict[str, list[float]]) -> list[Any]:
        results = []
        for problem, text, *_ in attempts:
            stated = problem.columns.get("reward_model")
            truth = stated.get("ground_truth") if isinstance(stated, Mapping) else None
            values = (problem.columns.get("data_source"), text, _label(problem) if truth is None else truth)
            extra = problem.columns.get("extra_info") or {}
            results.append(self._call(dict(zip(_VERL, (*values, extra), strict=True))))
        if any(map(inspect.iscoroutine, results)):
            results = self._run(_gathered(results))
        for result in results:
            for name, value in result.items() if isinstance(result, Mapping) else ():
                if name != "score" and isinstance(value, numbers.Real):
                    logged[str(name)].append(float(value))
        return [result.get("score", result) if isinstance(result, Mapping) else result for result in results]

    def _checked(self, returned: Any, count: int) -> list[float]:
        rule = f"it must return a list with a finite number, or None, for each of the {count} completions."
        rule = "it must return a finite number, or a mapping with one as `score`." if self._is_verls else rule

        def fault(what: str) -> RewardError:
            return RewardError(f"the reward function {self.name} returned {what}, but {rule}")

        if isinstance(returned, Mapping | Set | str | bytes) or not hasattr(returned, "__len__"):
            raise fault(f"{as_json(returned)!r:.80}, a {type(returned).__name__}")
        values = []
        for index, value in enumerate(returned if getattr(returned, "ndim", 1) else [returned]):
            try:
                values.append(math.nan if value is None else float(value))
            except (TypeError, ValueError, OverflowError, RuntimeError):
                values.append(math.inf)
            if value is not None and not math.isfinite(values[-1]):
                raise fault(f"{as_json(value)!r:.80} for completion {index}")
        if len(values) != count:
            raise fault(f"{len(values)} values")
        return values


def load_functions(
    names: Sequence[str], run: Callable[[Any], Any] = asyncio.run, importer: Importer | None = None
) -> list[FunctionReward]:
    importer = importer or Importer()
    return [FunctionReward(importer.callable("reward", SHIPPED.get(name, name)), name, run) for name in names]
