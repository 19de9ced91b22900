"""A conversation's turns in transformers' form: calls, the results that answer them, and reasoning."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fp4rl.errors import UsageError

Message = dict[str, Any]
Schema = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Our turns use the first."""

# Mistral's templates refuse any other.
_USUAL_ID = re.compile(r"[A-Za-z0-9]{9}")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None

    def entry(self) -> dict[str, Any]:
        """As `tool_calls` lists it."""
        entry = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return entry | {"id": self.id} if self.id else entry


def assistant_turn(content: str, calls: Sequence[Call] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = [call.entry() for call in calls]
    return message


def without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def reasoning_block(reasoning: str) -> str:
    trimmed = reasoning.strip("\n")
    return f"<think>\n{trimmed}\n</think>\n\n"


def runs(messages: Sequence[Message]) -> Iterator[tuple[str, list[Message]]]:
    """Neighbouring turns of one role, with that role."""
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        yield role, list(run)


def _calls_of(turns: Sequence[Message]) -> list[dict[str, Any]]:
    return [call for turn in turns for call in turn.get("tool_calls") or ()]


def _in_order(results: Sequence[Message], calls: Sequence[dict[str, Any]]) -> list[Message]:
    """A result belongs to the call with its id, or else to the first with its name, or else to the first left."""
    ids = [call.get("id") for call in calls]
    names = [call["function"]["name"] for call in calls]
    placed: dict[int, Message] = {}
    left = list(results)
    for key, of_calls in (("tool_call_id", ids), ("name", names)):
        free: dict[str, list[int]] = {}
        for place, value in enumerate(of_calls):
            if value and place not in placed:
                free.setdefault(value, []).append(place)
        unmatched = []
        for result in left:
            stated = result.get(key, "")
            if free.get(stated):
                placed[free[stated].pop(0)] = result
            elif stated and key == "tool_call_id" and len(calls) > 1 and all(ids):
                raise UsageError(f"a result has the id {stated!r:.60}, but no call before it waits for that")
            else:
                unmatched.append(result)
        left = unmatched
    open_places = (place for place in itertools.count() if place not in placed)
    for result in left:
        placed[next(open_places)] = result
    if (gap := next(open_places)) < len(results):
        raise UsageError(f"the call {ids[gap] or names[gap]!r:.60} has no result, but a later call has one")
    return [placed[place] for place in range(len(results))]


def with_ordered_results(messages: Sequence[Message]) -> list[Message]:
    """Most templates show no ids, so that only its place tells the model which call a result answers."""
    ordered: list[Message] = []
    calls: list[dict[str, Any]] = []
    for role, run in runs(messages):
        ordered += _in_order(run, calls) if role == "tool" else run
        calls = _calls_of(run)
    return ordered


def paired(messages: Sequence[Message]) -> list[Message]:
    """Each call has an id of its own, of nine letters and digits. Its result has that id, its name and its place."""
    used: set[str] = set()

    def distinct(stated: str | None) -> str:
        if not stated or not _USUAL_ID.fullmatch(stated) or stated in used:
            numbered = (f"call{number:05}" for number in itertools.count(len(used)))
            stated = next(candidate for candidate in numbered if candidate not in used)
        used.add(stated)
        return stated

    turns: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for message in with_ordered_results(messages):
        if message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": distinct(message.get("tool_call_id"))}
        elif not turns or turns[-1]["role"] != message["role"]:
            waiting = []
        if message.get("tool_calls"):
            calls = [call | {"id": distinct(call.get("id"))} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
            waiting += calls
        turns.append(message)
    return turns
