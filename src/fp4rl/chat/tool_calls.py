"""Finding the tool calls in what a model wrote."""

import json
import re
from typing import Any, NamedTuple

Message = dict[str, Any]

_OPENING = re.compile(r"<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>")
_CLOSING = re.compile(r"</tool_call>|<\|/tool_call\|>")
# Llama 3 writes a call with nothing around it.
_BARE = re.compile(r'\s*\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"')
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")
_FORM = '{"name": ..., "arguments": {...}}'
_MOST_BRACKETS = 200


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Reply(NamedTuple):
    content: str
    """Without the calls. One that cannot be read stays in it."""
    calls: list[Call]
    faults: list[str]
    """For each call that cannot be read, what the model is told."""

    def message(self) -> Message:
        """In transformers' form."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.calls]
        return {"role": "assistant", "content": self.content} | ({"tool_calls": calls} if calls else {})


def _json(text: str) -> Any:
    value = json.loads(text)
    # Logs and pipes must be able to carry it: no lone surrogate, no NaN, and no depth that ends in recursion.
    written = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    depth = 0
    for bracket in re.findall(rb"[][{}]", re.sub(rb'"(?:[^"\\]|\\.)*"', b"", written)):
        if (depth := depth + (1 if bracket in b"[{" else -1)) > _MOST_BRACKETS:
            raise ValueError("it is nested too deeply")
    return value


def _call(stated: Any) -> Call:
    if not isinstance(stated, dict) or not isinstance(stated.get("name"), str):
        raise ValueError("it has no name")
    arguments = stated.get("arguments", stated.get("parameters"))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict | None):
        raise ValueError("its arguments are no object")
    return Call(stated["name"], arguments or {})


def _calls(body: str) -> list[Call]:
    if named := _NAME_FIRST.match(body):
        return [_call({"name": named[1], "arguments": body[named.end() :]})]
    stated = _json(body)
    return list(map(_call, stated if isinstance(stated, list) else [stated]))


def parse_reply(text: str, is_reasoning: bool = False) -> Reply:
    """Reasoning holds no calls. `is_reasoning` says that the prompt has opened it."""
    reasoning, closed, answer = text.rpartition("</think>")
    if "<think>" in answer or (is_reasoning and not closed):
        return Reply(text, [], [])
    marked = "<tool_call>" + answer if _BARE.match(answer) else answer
    starts = [opening.span() for opening in _OPENING.finditer(marked)]
    if not starts:
        return Reply(text, [], [])
    kept, calls, faults = [reasoning + closed + marked[: starts[0][0]]], list[Call](), list[str]()
    for (start, inside), (end, _) in zip(starts, [*starts[1:], (len(marked), 0)], strict=True):
        body, *after = _CLOSING.split(marked[inside:end], maxsplit=1)
        try:
            calls += _calls(body)
            kept += after
        except (ValueError, RecursionError) as error:
            reason = (
                re.sub("( starting)? at$", "", error.msg)
                if isinstance(error, json.JSONDecodeError)
                else "it is not valid"
            )
            faults.append(
                f"The call cannot be read: {error if type(error) is ValueError else reason}. Write {_FORM}."
            )
            kept.append(marked[start if start or marked is answer else inside : end])
    return Reply("".join(kept).strip(), calls, faults)
