"""One response's environment and tool calls, on the side where the user's code runs.

A worker imports the tools once, and forks a copy of itself for each response. So a call that has to be killed
costs no other response its state, and no response sees what another has done.
"""

import contextlib
import inspect
import math
import random
import sys
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

from fp4rl.errors import UsageError, suggestion
from fp4rl.processes.child import reply, serve_forks, serve_requests
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.functions import reward_value
from fp4rl.tasks.tools.toolbox import ENVIRONMENT_COLUMN, SOLE, Sources, Toolbox
from fp4rl.tasks.user_code import Overdue, alarm, as_json, awaited, failure

# Far more than any token holds. The trainer cuts to whole tokens.
_CHARACTERS_A_TOKEN = 200


def error_result(fault: str, message: str, detail: str = "") -> dict[str, Any]:
    """A call that failed, in TRL's words. `fault` is the metric that counts it, and `detail` is for the user."""
    return {"content": str({"error": message}), "fault": fault, "detail": detail or message}


def timeout_result(name: str, seconds: float) -> dict[str, Any]:
    return error_result("tool_timeouts", f"{name} did not return within {seconds:g} seconds.")


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class Session:
    """The trainer calls its methods by name, and gets what they return as JSON."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._signatures = toolbox.signatures
        self._environment: Any = None

    def dispatch(self, method: str, *arguments: Any) -> dict[str, Any]:
        return dict(getattr(self, method)(*arguments))

    @contextlib.contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise UsageError(f"the environment's {method} raised {failure(error)}. Fix the method.") from None

    def _make_environment(self, name: str) -> None:
        with self._explained("constructor"):
            self._environment = self._toolbox.factories[name]()
        self._signatures = self._toolbox.signatures_of(type(self._environment))

    def _text_from(self, method: str, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        with self._explained(method):
            text = awaited(getattr(self._environment, method)(*arguments, **keywords))
        if not isinstance(text, str | None):
            raise UsageError(
                f"the environment's {method} returned {text!r:.60}, but must return text or None."
            )
        return {"text": None if text is None else _encodable(text)}

    def _reset_parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self._environment.reset).parameters.values())

    def _has(self, method: str) -> bool:
        return callable(getattr(self._environment, method, None))

    def _schemas(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": tool.schema} for tool in self._signatures.values()]

    def describe_toolbox(self) -> dict[str, Any]:
        return {
            "schemas": self._schemas(),
            "left_out": self._toolbox.left_out,
            "environments": list(self._toolbox.factories),
        }

    def describe_environment(self, name: str) -> dict[str, Any]:
        self._make_environment(name)
        named = [p for p in self._reset_parameters() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return {
            "schemas": self._schemas(),
            "columns": [p.name for p in named if p.default is p.empty and p.name != "prompt"],
            "responds": self._has("respond"),
            "reward": type(self._environment).__name__ if self._has("get_reward") else None,
        }

    def reset(self, row: Mapping[str, Any]) -> dict[str, Any]:
        self._make_environment(SOLE if SOLE in self._toolbox.factories else row[ENVIRONMENT_COLUMN])
        parameters = self._reset_parameters()
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            row = {p.name: row[p.name] for p in parameters if p.name in row}
        return self._text_from("reset", **row)

    def respond(self, text: str) -> dict[str, Any]:
        return self._text_from("respond", text) if self._has("respond") else {"text": None}

    def call(
        self, name: str, arguments: Mapping[str, Any], seconds: float, most_tokens: int
    ) -> dict[str, Any]:
        signatures = self._signatures
        if name not in signatures:
            known = suggestion(name, signatures) or f" The tools are: {', '.join(signatures)}."
            return error_result("malformed_calls", f"There is no tool {name}.{known}")
        try:
            values = signatures[name].converted(arguments)
        except ValueError as error:
            return error_result("malformed_calls", str(error))
        most_characters = most_tokens * _CHARACTERS_A_TOKEN
        try:
            with alarm(seconds):
                function = self._toolbox.functions.get(name) or getattr(self._environment, name)
                result = awaited(function(**values))
                return {"content": _encodable(str(result)[:most_characters])}
        except Overdue:
            return timeout_result(name, seconds)
        except BaseException as error:
            message = _encodable(str(error)[:most_characters]) or type(error).__name__
            return error_result("tool_errors", message, f"{name} raised {failure(error):.400}")

    def score(self, attempt: Attempt, step: int, steps: int) -> dict[str, Any]:
        scores = [
            reward([attempt], step, steps, environments=[self._environment])
            for reward in self._toolbox.rewards
        ]
        if self._has("get_reward"):
            scores.append(Rewards([self._own_reward()], {}, {}))
        elif SOLE not in self._toolbox.factories:
            # Another of the environments may have a reward.
            scores.append(Rewards([math.nan], {}, {}))
        return {"scores": [vars(score) for score in scores]}

    def _own_reward(self) -> float:
        with self._explained("get_reward"):
            returned = awaited(self._environment.get_reward())
        value = reward_value(returned)
        if value is None:
            rule = "must return a finite number or None"
            raise UsageError(f"the environment's get_reward returned {as_json(returned)!r:.60}, but {rule}.")
        return value


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def serve(parent: Connection, sources: Sources) -> None:
    """The program of the tools' worker."""
    toolbox = Toolbox(sources)

    def serve_response(connection: Connection, seed: int) -> None:
        _seed(seed)
        serve_requests(connection, Session(toolbox).dispatch)

    reply(parent, {})
    serve_forks(parent, serve_response)


def serve_on_thread(connection: Connection, toolbox: Toolbox) -> None:
    """In the trainer's own process, where no call can be interrupted."""
    serve_requests(connection, Session(toolbox).dispatch)
