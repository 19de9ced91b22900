"""Users' reward functions, with TRL's signature or verl's: calling them, here or in a worker, and checking them."""

import asyncio
import contextlib
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.processes.child import reply, serve_requests
from fp4rl.processes.parent import Worker
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.rewards.attempts import Attempt, RewardError, Rewards
from fp4rl.tasks.user_code import Importer, as_json, failure, worker_failures_as

ENVIRONMENTS = "environments"
SHIPPED = {"gym": "fp4rl.tasks.data.gym:gym"}
_TRL_KEYWORDS = (
    "prompts",
    "completions",
    "completion_ids",
    "label",
    "trainer_state",
    "log_metric",
    "log_extra",
)
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


def _label(problem: Problem) -> Any:
    return problem.label if problem.structured_label is None else problem.structured_label


def _completion(attempt: Attempt) -> str | list[dict[str, Any]]:
    """As in TRL, a conversation gets a message, and plain text gets plain text. A dialogue gets all its messages."""
    return attempt.messages if attempt.turns or attempt.problem.is_chat else attempt.text


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    columns = attempt.problem.columns
    reward_model = columns.get("reward_model")
    truth = reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else None
    return {
        "data_source": columns.get("data_source"),
        "solution_str": attempt.text,
        "ground_truth": _label(attempt.problem) if truth is None else truth,
        "extra_info": columns.get("extra_info") or {},
    }


def reward_value(returned: Any) -> float | None:
    """NaN stands for a function's None. None means that what it returned is no finite number."""
    if returned is None:
        return math.nan
    try:
        value = float(returned)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return value if math.isfinite(value) else None


async def _gathered(results: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*results))


class FunctionReward:
    def __init__(
        self, function: Callable[..., Any], name: str, run: Callable[[Any], Any] = asyncio.run
    ) -> None:
        """`run` runs a coroutine."""
        self.function = function
        self.name = name
        self._run = run
        try:
            self._parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            raise UsageError(
                f"reward is {name!r}, but its signature cannot be read. Wrap it in a function."
            ) from None
        self._is_verls = "solution_str" in self._parameters
        keywords = _VERL_KEYWORDS if self._is_verls else _TRL_KEYWORDS
        needed = [
            p
            for p in self._parameters.values()
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self.columns = [p.name for p in needed if p.name not in keywords]
        """Those that the data must have."""
        # TRL's rewards often take them out of **kwargs.
        constants = getattr(getattr(function, "__code__", None), "co_consts", ())
        self.reads_environments = ENVIRONMENTS in self._parameters or ENVIRONMENTS in constants
        unfillable = [p.name for p in needed if p.kind is p.POSITIONAL_ONLY]
        if self._is_verls:
            unfillable += self.columns
        if unfillable:
            raise UsageError(
                f"reward is {name!r}, but its parameter {unfillable[0]} cannot be filled. It is called with the "
                f"keywords {', '.join(keywords)}."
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
                if self._is_verls:
                    returned = self._call_as_verl(attempts, logged)
                else:
                    returned = self._call_as_trl(attempts, hooks)
        except (Exception, SystemExit, GeneratorExit, asyncio.CancelledError) as error:
            raise RewardError(
                f"the reward function {self.name} raised {failure(error)}. Fix the function."
            ) from error
        metrics = {f"reward_{name}": sum(values) / len(values) for name, values in logged.items()}
        return Rewards(self._checked(returned, len(attempts)), metrics, extras)

    def _call(self, arguments: dict[str, Any]) -> Any:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if not takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        return self.function(**arguments)

    def _call_as_trl(self, attempts: Sequence[Attempt], hooks: dict[str, Any]) -> Any:
        """Once, with a list for each keyword."""
        problems = [attempt.problem for attempt in attempts]
        present = [name for problem in problems for name in problem.columns]
        arguments = {"label": [_label(problem) for problem in problems]}
        for name in dict.fromkeys(self.columns + present):
            arguments[name] = [problem.columns.get(name) for problem in problems]
        arguments["prompts"] = [problem.prompt for problem in problems]
        arguments["completions"] = [_completion(attempt) for attempt in attempts]
        arguments["completion_ids"] = [attempt.token_ids for attempt in attempts]
        returned = self._call(arguments | hooks)
        if inspect.iscoroutine(returned):
            returned = self._run(returned)
        # A generator's code runs only now.
        return list(returned) if hasattr(returned, "__next__") else returned

    def _call_as_verl(self, attempts: Sequence[Attempt], logged: dict[str, list[float]]) -> list[Any]:
        """Once for each response. A mapping's other numbers are logged."""
        results = [self._call(_verl_arguments(attempt)) for attempt in attempts]
        if any(map(inspect.iscoroutine, results)):
            results = self._run(_gathered(results))
        scores = []
        for result in results:
            if not isinstance(result, Mapping):
                scores.append(result)
                continue
            scores.append(result.get("score", result))
            for name, value in result.items():
                if name != "score" and isinstance(value, numbers.Real):
                    logged[str(name)].append(float(value))
        return scores

    def _checked(self, returned: Any, count: int) -> list[float]:
        if self._is_verls:
            rule = "it must return a finite number, or a mapping with one as `score`."
        else:
            rule = (
                f"it must return a list with a finite number, or None, for each of the {count} completions."
            )

        def fault(what: str) -> RewardError:
            return RewardError(f"the reward function {self.name} returned {what}, but {rule}")

        if isinstance(returned, Mapping | Set | str | bytes) or not hasattr(returned, "__len__"):
            raise fault(f"{as_json(returned)!r:.80}, a {type(returned).__name__}")
        is_scalar_array = getattr(returned, "ndim", None) == 0
        entries: Any = [returned] if is_scalar_array else returned
        values = []
        for index, entry in enumerate(entries):
            value = reward_value(entry)
            if value is None:
                raise fault(f"{as_json(entry)!r:.80} for completion {index}")
            values.append(value)
        if len(values) != count:
            raise fault(f"{len(values)} values")
        return values


def load_functions(
    names: Sequence[str], run: Callable[[Any], Any] = asyncio.run, importer: Importer | None = None
) -> list[FunctionReward]:
    importer = importer or Importer()
    return [FunctionReward(importer.callable("reward", SHIPPED.get(name, name)), name, run) for name in names]


def out_of_time(name: str, seconds: float) -> RewardError:
    return RewardError(
        f"the reward function {name} did not return within {seconds:g} seconds. Fix what it waits for, or raise "
        "--reward-timeout."
    )


class RewardProcess:
    """Reward functions in a worker of their own, which keeps their state for as long as a run lasts."""

    def __init__(self, names: Sequence[str], seconds: float) -> None:
        self.names = list(names)
        self.seconds = seconds
        self._worker = self._start()
        self.columns: list[list[str]] = self._worker.first_reply["columns"]
        """For each function, those that the data must have."""
        self.read_environments: list[bool] = self._worker.first_reply["read_environments"]

    def _start(self) -> Worker:
        with worker_failures_as(UsageError, f"the reward function {', '.join(self.names)}"):
            return Worker(__name__, [self.names])

    def call(self, index: int, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        if self._worker.is_closed:
            self._worker = self._start()
        name = self.names[index]
        try:
            with worker_failures_as(RewardError, f"the reward function {name}"):
                fields = self._worker.ask(index, list(attempts), step, steps, seconds=self.seconds)
        except TimeoutError:
            raise out_of_time(name, self.seconds) from None
        return Rewards(**fields)

    def close(self) -> None:
        self._worker.close()


def serve(parent: Connection, names: Sequence[str]) -> None:
    """The program of a RewardProcess's worker."""
    # One loop for all steps, so that a function's clients and locks stay usable.
    functions = load_functions(names, asyncio.Runner().run)

    def answer(index: int, attempts: Sequence[Attempt], step: int, steps: int) -> dict[str, Any]:
        return vars(functions[index](attempts, step, steps))

    columns = [function.columns for function in functions]
    read_environments = [function.reads_environments for function in functions]
    reply(parent, {"columns": columns, "read_environments": read_environments})
    serve_requests(parent, answer)
