"""One response's environment and tool calls, on the side where the user's code runs."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from fp4rl.errors import UsageError, suggestion
from fp4rl.processes import reply
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.tools.toolbox import Toolbox
from fp4rl.tasks.tools.waiting import awaited
from fp4rl.tasks.user_code import Overdue, alarm, as_json, failure

# Far more than any token holds. The trainer cuts to whole tokens.
_CHARACTERS_A_TOKEN = 200


def told(fault: str, message: str, detail: str = "") -> dict[str, Any]:
    """A call that failed, in TRL's words. `fault` is the metric that counts it, and `detail` is for the user."""
    return {"content": str({"error": message}), "fault": fault, "detail": detail or message}


def timed_out(name: str, seconds: float) -> dict[str, Any]:
    return told("tool_timeouts", f"{name} did not return within {seconds:g} seconds.")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class Session:
    """Its public methods are the questions that the trainer asks."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._signatures = toolbox, toolbox.signatures
        self._environment: Any = None

    @contextlib.contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise UsageError(f"the environment's {method} raised {failure(error)}. Fix the method.") from None

    def _make_environment(self) -> None:
        if self._toolbox.factory:
            with self._explained("constructor"):
                self._environment = self._toolbox.factory()
            self._signatures = self._toolbox.signatures_of(type(self._environment))

    def _text_from(self, method: str, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self._explained(method):
            text = awaited(getattr(self._environment, method)(*arguments, **keywords))
        if not isinstance(text, str | None):
            raise UsageError(
                f"the environment's {method} returned {text!r:.60}, but must return text or None."
            )
        return {"text": text and _encodable(text)}

    def _reset_parameters(self) -> list[inspect.Parameter]:
        return (
            list(inspect.signature(self._environment.reset).parameters.values())
            if self._toolbox.factory
            else []
        )

    def describe(self) -> dict[str, Any]:
        self._make_environment()
        named = [p for p in self._reset_parameters() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        has_reward = callable(getattr(self._environment, "get_reward", None))
        return {
            "schemas": [{"type": "function", "function": tool.schema} for tool in self._signatures.values()],
            "left_out": self._toolbox.left_out,
            "columns": [p.name for p in named if p.default is p.empty and p.name != "prompt"],
            "responds": callable(getattr(self._environment, "respond", None)),
            "reward": type(self._environment).__name__ if has_reward else None,
        }

    def reset(self, row: Mapping[str, Any]) -> dict[str, Any]:
        self._make_environment()
        parameters = self._reset_parameters()
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            row = {p.name: row[p.name] for p in parameters if p.name in row}
        return self._text_from("reset", **row)

    def respond(self, text: str) -> dict[str, Any]:
        return self._text_from("respond", text)

    def call(
        self, name: str, arguments: Mapping[str, Any], seconds: float, most_tokens: int
    ) -> dict[str, Any]:
        signatures = self._signatures
        if name not in signatures:
            known = suggestion(name, signatures) or f" The tools are: {', '.join(signatures)}."
            return told("malformed_calls", f"There is no tool {name}.{known}")
        try:
            values = signatures[name].converted(arguments)
        except ValueError as error:
            return told("malformed_calls", str(error))
        function, most = self._toolbox.functions.get(name), most_tokens * _CHARACTERS_A_TOKEN
        try:
            with alarm(seconds):
                return {
                    "content": _encodable(
                        str(awaited((function or getattr(self._environment, name))(**values)))[:most]
                    )
                }
        except Overdue:
            return timed_out(name, seconds)
        except BaseException as error:
            message = _encodable(str(error)[:most]) or type(error).__name__
            return told("tool_errors", message, f"{name} raised {failure(error):.400}")

    def score(self, attempt: Attempt, step: int, steps: int) -> dict[str, Any]:
        scores = [
            reward([attempt], step, steps, environments=[self._environment])
            for reward in self._toolbox.rewards
        ]
        if callable(getattr(self._environment, "get_reward", None)):
            with self._explained("get_reward"):
                given = awaited(self._environment.get_reward())
            value = math.inf
            with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
                value = math.nan if given is None else float(given)
            if given is not None and not math.isfinite(value):
                rule = "must return a finite number or None"
                raise UsageError(f"the environment's get_reward returned {as_json(given)!r:.60}, but {rule}.")
            scores.append(Rewards([value], {}, {}))
        return {"scores": list(map(vars, scores))}


def answer_questions(
    toolbox: Toolbox,
    trainer: Connection,
    guard: Callable[[float], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> None:
    """Until the trainer hangs up. `guard` is told how long each answer may take."""
    session = Session(toolbox)
    with trainer, contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments, seconds = trainer.recv()
            with guard(seconds):
                try:
                    reply(trainer, **getattr(session, method)(*arguments))
                except UsageError as error:
                    reply(trainer, error=str(error))
