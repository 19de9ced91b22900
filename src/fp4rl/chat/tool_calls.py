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
        message: Message = {"role": "assistant", "content": self.content}
        if self.calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in self.calls]
        return message


def _json(text: str) -> Any:
    value = json.loads(text)
    # Logs and pipes must be able to carry it: no lone surrogate, no NaN, and no depth that ends in recursion.
    written = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    depth = 0
    for bracket in re.findall(rb"[][{}]", re.sub(rb'"(?:[^"\\]|\\.)*"', b"", written)):
        depth += 1 if bracket in b"[{" else -1
        if depth > _MOST_BRACKETS:
            raise ValueError("it is nested too deeply")
    return value


def _call(stated: Any) -> Call:
    if not isinstance(stated, dict) or not isinstance(stated.get("name"), str):
        raise ValueError("it has no name")
    arguments = stated.get("arguments", stated.get("parameters"))
    if isinstance(arguments, str):
        arguments = _json(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError("its arguments are no object")
    return Call(stated["name"], arguments or {})


def _calls(body: str) -> list[Call]:
    if named := _NAME_FIRST.match(body):
        return [_call({"name": named[1], "arguments": body[named.end() :]})]
    stated = _json(body)
    return list(map(_call, stated if isinstance(stated, list) else [stated]))


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        reason = re.sub("( starting)? at$", "", error.msg)
    elif type(error) is ValueError:
        reason = str(error)
    else:
        reason = "it is not valid"
    return f"The call cannot be read: {reason}. Write {_FORM}."


def parse_reply(text: str, is_reasoning: bool = False) -> Reply:
    """Reasoning holds no calls. `is_reasoning` says that the prompt has opened it."""
    reasoning, closed, answer = text.rpartition("</think>")
    if "<think>" in answer or (is_reasoning and not closed):
        return Reply(text, [], [])
    is_bare = bool(_BARE.match(answer))
    marked = "<tool_call>" + answer if is_bare else answer
    openings = list(_OPENING.finditer(marked))
    if not openings:
        return Reply(text, [], [])
    ends = [opening.start() for opening in openings[1:]] + [len(marked)]
    kept = [reasoning + closed + marked[: openings[0].start()]]
    calls: list[Call] = []
    faults: list[str] = []
    for opening, end in zip(openings, ends, strict=True):
        inside = marked[opening.end() : end]
        body, *after = _CLOSING.split(inside, maxsplit=1)
        try:
            calls += _calls(body)
            kept += after
        except (ValueError, RecursionError) as error:
            faults.append(_fault(error))
            is_our_mark = is_bare and opening.start() == 0
            kept.append(inside if is_our_mark else opening[0] + inside)
    return Reply("".join(kept).strip(), calls, faults)
