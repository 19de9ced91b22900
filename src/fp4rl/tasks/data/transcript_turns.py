"""From stored turns and tools to transformers' form. A UsageError's message here continues "FILE, row N: "."""

import json
from typing import Any

from fp4rl.chat.tool_calls import Call, Message, Reply
from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import checked_text
from fp4rl.tasks.data.turns import read_turns

_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_NAMES = {"developer": "system"} | dict.fromkeys(
    ("observation", "function", "function_response", "tool_response", "ipython"), "tool"
)
_CALL_KEYS = ("tool_calls", "function_call")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decoded(what: str, value: Any) -> Any:
    """A table gives each object the fields of all others, as nulls. Only in JSON text is a null meant."""
    try:
        text = value if isinstance(value, str) else json.dumps(_without_nulls(value), default=str)
        decoded = json.loads(text.strip() or "null")
        checked_text(json.dumps(decoded, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} cannot be read as JSON ({error}): {value!r:.60}") from None
    return decoded


def _functions(what: str, value: Any) -> list[dict[str, Any]]:
    """Calls and tools come alone or listed, bare or under `function`, and as JSON text at any depth."""
    listed, functions = _decoded(what, value) or [], []
    for entry in listed if isinstance(listed, list) else [listed]:
        function = _decoded(what, entry) if isinstance(entry, str) else entry
        function = function.get("function", function) if isinstance(function, dict) else function
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(f"{what} hold {entry!r:.60}, but each must be a function with a name")
        functions.append(function)
    return functions


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = _functions("its tools", value)
    for tool in tools:
        if isinstance(tool.get("parameters"), str):
            tool["parameters"] = _decoded(f"the parameters of {tool['name']:.60}", tool["parameters"])
    return [{"type": "function", "function": tool} for tool in tools]


def _calls(value: Any) -> list[Call]:
    calls = []
    for function in _functions("a turn's calls", value):
        what, arguments = (
            f"the arguments of {function['name']:.60}",
            function.get("arguments", function.get("parameters")),
        )
        arguments = _decoded(what, arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict | None):
            raise UsageError(f"{what} are {arguments!r:.60}, but must be an object")
        calls.append(Call(function["name"], arguments or {}))
    return calls


def _message(turn: Any) -> Message:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise UsageError(f"it holds {turn!r:.60}, but each turn must have a role and content")
    role, content = (
        _OTHER_NAMES.get(role.lower(), role.lower()),
        turn.get("content" if turn.get("role") else "value"),
    )
    if role in _CALL_ROLES:
        return Reply("", _calls(content), []).message()
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content)
    if role == "tool" and not isinstance(content, str | None) and not is_parts:
        content = json.dumps(_without_nulls(content), ensure_ascii=False, default=str)
    rest = {key: value for key, value in turn.items() if key not in _CALL_KEYS}
    message: Message = read_turns([rest | {"role": role, "content": "" if content is None else content}])[0][
        0
    ]
    if message["role"] not in _ROLES:
        raise UsageError(f"a turn has the role {role!r:.40}, but must have one of: {', '.join(_ROLES)}")
    if message["role"] == "tool" and isinstance(turn.get("name"), str):
        return message | {"name": checked_text(turn["name"])}
    if message["role"] != "assistant":
        return message
    if turn.get("weight") not in (None, 1):
        raise UsageError(
            f"an assistant's turn has the weight {turn['weight']!r:.20}, but all are learned alike"
        )
    message = Reply(
        message["content"], [call for key in _CALL_KEYS for call in _calls(turn.get(key))], []
    ).message()
    reasoning = turn.get("reasoning_content")
    return message | ({"reasoning_content": checked_text(reasoning)} if isinstance(reasoning, str) else {})


def read_messages(value: Any) -> list[Message]:
    """Calls that are stored as turns of their own join the assistant's turn before them."""
    turns = _decoded("its conversation", value) if isinstance(value, str) else value
    if not isinstance(turns, list):
        raise UsageError(f"its conversation is {value!r:.60}, but must be a list of turns")
    messages: list[Message] = []
    for message in map(_message, turns):
        if (
            messages
            and messages[-1]["role"] == "assistant"
            and "tool_calls" in message
            and not message["content"]
        ):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages
