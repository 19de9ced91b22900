"""Finding the tool calls in what a model wrote. It is read from left to right, so no tag counts inside a call."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fp4rl.chat import xml_calls
from fp4rl.chat.messages import Call, Message, Schema, assistant_turn

_OPENING = re.compile(r"<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>")
_CLOSING = re.compile(r"</tool_call>|<\|/tool_call\|>")
_TAG = re.compile(rf"</?think>|{_OPENING.pattern}")
_BOUNDARY = re.compile(f"{_CLOSING.pattern}|{_OPENING.pattern}")
_END = re.compile(rf"[\s;]*(?:{_CLOSING.pattern}|\Z|(?={_TAG.pattern}))")
_ANOTHER = re.compile(r"[\s;]*(?=\{|<function=)")
_JOINED = re.compile(r';\s*(?=\{\s*"(?:name|type|function|parameters)")')
_SPACE = re.compile(r"\s*")
# Llama 3 writes a call with nothing around it. This tells one whose JSON is broken from an answer.
_BARE = re.compile(
    r'\{\s*(?:"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"|"type"\s*:\s*"function"|"function"\s*:\s*\{)'
)
_KEYS_OF_A_CALL = {"type", "id", "name", "parameters", "arguments"}
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w*))?\[ARGS\]")
_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_JSON_FORM = '{"name": ..., "arguments": {...}}'
_MOST_BRACKETS = 200


class Fault(NamedTuple):
    """A call that cannot be read."""

    place: int
    """Among all of its turn's calls."""
    reason: str
    """What the model is told."""


class Reply(NamedTuple):
    content: str
    """Without the calls. One that cannot be read stays in it."""
    calls: list[Call]
    faults: list[Fault]

    def message(self) -> Message:
        return assistant_turn(self.content, self.calls)

    def as_written(self) -> list[Call | Fault]:
        ordered: list[Call | Fault] = [*self.calls]
        for fault in self.faults:
            ordered.insert(fault.place, fault)
        return ordered


class _Span(NamedTuple):
    start: int
    end: int
    calls: list[Call]
    fault: str | None = None


def _require_portable(value: Any) -> None:
    """Logs and pipes must be able to carry it: no lone surrogate, no NaN, and no depth that ends in recursion."""
    written = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    depth = 0
    for bracket in re.findall(rb"[][{}]", re.sub(rb'"(?:[^"\\]|\\.)*"', b"", written)):
        depth += 1 if bracket in b"[{" else -1
        if depth > _MOST_BRACKETS:
            raise ValueError("it is nested too deeply")


def _after_space(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place


def _json_at(text: str, place: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, _after_space(text, place))


def _flattened(stated: Any) -> Any:
    """The name and the arguments may stand under `function`, or the name alone may."""
    if not isinstance(stated, dict) or "name" in stated or "function" not in stated:
        return stated
    flat = dict(stated)
    function = flat.pop("function")
    return flat | (function if isinstance(function, dict) else {"name": function})


def _call(stated: Any) -> Call:
    stated = _flattened(stated)
    if not isinstance(stated, dict) or not isinstance(stated.get("name"), str):
        raise ValueError("it has no name")
    arguments = stated.get("arguments", stated.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError("its arguments are no object")
    has_id = isinstance(stated.get("id"), str) and _ID.fullmatch(stated["id"])
    return Call(stated["name"], arguments or {}, stated["id"] if has_id else None)


def _calls_at(text: str, place: int, tools: Sequence[Schema]) -> tuple[list[Call], int]:
    """One call or one list of them, and where that ends."""
    if function := xml_calls.FUNCTION.match(text, place):
        call, end = xml_calls.read_function(text, function, tools)
        return [call], end
    if named := _NAME_FIRST.match(text, place):
        arguments, end = _json_at(text, named.end())
        return [_call({"name": named[1], "id": named[2], "arguments": arguments})], end
    stated, end = _json_at(text, place)
    return list(map(_call, stated if isinstance(stated, list) else [stated])), end


def _is_bare_call(text: str, place: int, tools: Sequence[Schema]) -> bool:
    try:
        stated = _flattened(_json_at(text, place)[0])
    except (ValueError, RecursionError):
        return bool(_BARE.match(text, _after_space(text, place)))
    if not isinstance(stated, dict) or not isinstance(stated.get("name"), str):
        return False
    if not ("arguments" in stated or "parameters" in stated or stated.get("type") == "function"):
        return False
    if any(tool["function"]["name"] == stated["name"] for tool in tools):
        return True
    arguments = stated.get("arguments", stated.get("parameters", {}))
    return stated.keys() <= _KEYS_OF_A_CALL and str(arguments).startswith("{")


def _reason(error: Exception, is_xml: bool) -> str:
    if isinstance(error, json.JSONDecodeError):
        reason = re.sub("( starting)? at$", "", error.msg)
    elif type(error) is ValueError:
        reason = str(error)
    else:
        reason = "it is not valid"
    return f"The call cannot be read: {reason}. Write {xml_calls.FORM if is_xml else _JSON_FORM}."


def _end_of_broken(text: str, place: int) -> int:
    """Its own closing tag, or else the next tag of any kind."""
    boundary = _BOUNDARY.search(text, place)
    if boundary and _CLOSING.fullmatch(boundary[0]):
        return boundary.end()
    tag = _TAG.search(text, place)
    return tag.start() if tag else len(text)


def _spans(text: str, start: int, place: int, tools: Sequence[Schema]) -> Iterator[_Span]:
    """The calls that follow one opening tag, which reaches from `start` to `place`."""
    while True:
        try:
            calls, end = _calls_at(text, place, tools)
            _require_portable(calls)
            last = _END.match(text, end)
            following = last or _ANOTHER.match(text, end)
            if not following:
                raise ValueError("other text follows it")
        except (ValueError, RecursionError) as error:
            reason = _reason(error, is_xml=bool(xml_calls.FUNCTION.match(text, place)))
            end = _end_of_broken(text, place)
            following = _JOINED.search(text, place, end)
            yield _Span(start, following.end() if following else end, [], reason)
            if not following:
                return
        else:
            yield _Span(start, following.end(), calls)
            if last:
                return
        start = place = following.end()


def _outside_reasoning(text: str, is_reasoning: bool, tools: Sequence[Schema]) -> list[_Span]:
    spans: list[_Span] = []
    place = 0
    starts_answer = not is_reasoning
    while True:
        if starts_answer and _is_bare_call(text, place, tools):
            spans += _spans(text, place, place, tools)
            place = spans[-1].end
        tag = _TAG.search(text, place)
        if not tag:
            return spans
        place = tag.end()
        starts_answer = tag[0] == "</think>"
        if tag[0] == "<think>":
            is_reasoning = True
        elif tag[0] == "</think>":
            if not is_reasoning:
                # The opening tag was left out, so all before was reasoning.
                spans = []
            is_reasoning = False
        else:
            found = list(_spans(text, tag.start(), place, tools))
            place = found[-1].end
            if not is_reasoning:
                spans += found


def parse_reply(text: str, is_reasoning: bool = False, tools: Sequence[Schema] = ()) -> Reply:
    """Reasoning holds no calls. `is_reasoning` says that the prompt has opened it.

    The schemas of the `tools` give their types to the values of calls in XML.
    """
    spans = _outside_reasoning(text, is_reasoning, tools)
    if not spans:
        return Reply(text, [], [])
    kept = []
    place = 0
    calls: list[Call] = []
    faults: list[Fault] = []
    for span in spans:
        if span.fault:
            faults.append(Fault(len(calls) + len(faults), span.fault))
        else:
            calls += span.calls
            kept.append(text[place : span.start])
            place = span.end
    return Reply("".join([*kept, text[place:]]).strip(), calls, faults)
