"""Stored turns, calls, tools and template options, from their many layouts into transformers' form.

The message of a UsageError continues "FILE, row N: ".
"""

import ast
import contextlib
import json
import re
from typing import Any

from fp4rl.chat.messages import REASONING_KEYS, Call, Message, assistant_turn, with_ordered_results, without
from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import checked_text, lookup, read_turns

TOOL_COLUMNS = ("tools", "functions")
OPTIONS_COLUMN = "chat_template_kwargs"
MARKS = ("train", "training", "weight", "loss", "loss_mask", "step_loss_mask", "masked", "train_detail")
"""The keys by which trainers say whether a turn is learned."""

_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call", "assistant_tool_call")
_ROLE_SYNONYMS = {
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_CALL_KEYS = ("tool_calls", "function_call")
_KEYS_WITHOUT_TEXT = ("role", "from", "name", "id", "tool_call_id")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _from_text(text: str) -> Any:
    """pandas writes a table's lists and mappings as Python does."""
    if re.match(r"[\[\s]*\{\s*'", text):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))
    return json.loads(text or "null")


def _decoded(what: str, value: Any) -> Any:
    """A table gives each object the fields of all others, as nulls. Only in JSON text is a null meant."""
    try:
        text = value if isinstance(value, str) else json.dumps(_without_nulls(value), default=str)
        decoded = _from_text(text.strip())
        checked_text(json.dumps(decoded, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} cannot be read as JSON ({error}): {value!r:.60}") from None
    return decoded


def _functions(what: str, value: Any) -> list[tuple[dict[str, Any], Any]]:
    """Each with its id. Calls and tools come alone or listed, bare or under `function`, and as JSON text."""
    decoded = _decoded(what, value) or []
    functions = []
    for entry in decoded if isinstance(decoded, list) else [decoded]:
        outer = _decoded(what, entry) if isinstance(entry, str) else entry
        function = outer.get("function", outer) if isinstance(outer, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(f"{what} hold {entry!r:.60}, but each must be a function with a name")
        functions.append((function, outer.get("id")))
    return functions


def row_tools(row: dict[str, Any]) -> list[dict[str, Any]]:
    tools = []
    for name, value in lookup(row, TOOL_COLUMNS):
        for tool, _ in _functions(f"its {name}", value):
            if isinstance(tool.get("parameters"), str):
                tool["parameters"] = _decoded(f"the parameters of {tool['name']:.60}", tool["parameters"])
            tools.append({"type": "function", "function": tool})
    return tools


def row_options(row: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in lookup(row, (OPTIONS_COLUMN,)):
        stated = _decoded(f"its {name}", value)
        if not isinstance(stated, dict | None):
            raise UsageError(f"its {name} are {value!r:.60}, but must map names to values")
        options |= stated or {}
    return options


def _id(stated: Any) -> str | None:
    return None if stated in (None, "") else checked_text(str(stated))


def _calls(value: Any) -> list[Call]:
    calls = []
    for function, call_id in _functions("a turn's calls", value):
        what = f"the arguments of {function['name']:.60}"
        arguments = function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = _decoded(what, arguments)
        if not isinstance(arguments, dict | None):
            raise UsageError(f"{what} are {arguments!r:.60}, but must be an object")
        calls.append(Call(function["name"], arguments or {}, _id(call_id)))
    return calls


def _reasoning(turn: dict[str, Any]) -> dict[str, str]:
    """As the entry of one of our turns, if there is any."""
    texts = [turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str) and turn[key].strip()]
    return {"reasoning_content": checked_text(texts[0])} if texts else {}


def _role(turn: Any) -> str | None:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    return _ROLE_SYNONYMS.get(role.lower(), role.lower()) if isinstance(role, str) else None


def _require_no_stray_text(turn: dict[str, Any], text_key: str) -> None:
    """For a turn without content."""
    for key, value in without(turn, *_KEYS_WITHOUT_TEXT, *_CALL_KEYS, *REASONING_KEYS, *MARKS).items():
        if value:
            raise UsageError(f"a turn has {key!r:.40} but no {text_key!r}, which must hold its text")


def _require_one_reasoning(turn: dict[str, Any]) -> None:
    stated = {key: turn[key] for key in REASONING_KEYS if turn.get(key)}
    for key, value in stated.items():
        if not isinstance(value, str):
            raise UsageError(f"a turn's {key} is {value!r:.60}, but must be text")
    if len({text.strip() for text in stated.values()} - {""}) > 1:
        raise UsageError(f"a turn holds different reasoning in {' and '.join(stated)}. Keep one")


def _message(turn: Any) -> Message:
    role = _role(turn)
    if role is None:
        raise UsageError(f"it holds {turn!r:.60}, but each turn must have a role and content")
    text_key = "content" if turn.get("role") else "value"
    content = turn.get(text_key)
    marks = {key: turn[key] for key in MARKS if turn.get(key) is not None}
    _require_one_reasoning(turn)
    if role in _CALL_ROLES:
        return assistant_turn("", _calls(content)) | _reasoning(turn) | marks
    calls = [call for key in _CALL_KEYS for call in _calls(turn.get(key))]
    if content is None:
        if not calls:
            _require_no_stray_text(turn, text_key)
        content = ""
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content)
    if role == "tool" and not isinstance(content, str) and not (is_parts and content):
        content = json.dumps(_without_nulls(content), ensure_ascii=False, default=str)
    turns, _ = read_turns([without(turn, *_CALL_KEYS) | {"role": role, "content": content}])
    message: Message = turns[0] | marks
    if message["role"] not in _ROLES:
        raise UsageError(f"a turn has the role {role!r:.40}, but must have one of: {', '.join(_ROLES)}")
    if message["role"] == "assistant":
        return assistant_turn(message["content"], calls) | _reasoning(turn) | marks
    if calls:
        raise UsageError(f"a turn with the role {role!r:.40} holds calls, but only the assistant's may")
    if message["role"] == "tool":
        message |= {key: _id(turn[key]) for key in ("name", "tool_call_id") if _id(turn.get(key))}
    return message


def _continues(message: Message, previous: Message) -> bool:
    """Whether it is only further calls of the turn before."""
    notes = without(message, "role", "content", "tool_calls")
    adds_nothing = not message["content"] and all(previous.get(key) == notes[key] for key in notes)
    return previous["role"] == "assistant" and "tool_calls" in message and adds_nothing


def holds_turns(cell: Any) -> bool:
    """A table holds them as text."""
    return bool(re.match(r"""\s*\[\s*\{\s*["']""", cell)) if isinstance(cell, str) else isinstance(cell, list)


def _listed(cell: Any) -> list[Any]:
    turns = _decoded("its conversation", cell) if isinstance(cell, str) else cell
    if not isinstance(turns, list):
        raise UsageError(f"its conversation is {cell!r:.60}, but must be a list of turns")
    return turns


def read_conversation(cell: Any) -> list[Message]:
    """Turns keep their MARKS. Calls that are stored as turns of their own join the assistant's turn before them."""
    messages: list[Message] = []
    for message in map(_message, _listed(cell)):
        if messages and _continues(message, messages[-1]):
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return with_ordered_results(messages)


def _has_calls(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return False
    is_observation = "observation" in (turn.get("role"), turn.get("from"))
    return is_observation or _role(turn) in ("function_call", "tool_call") or any(map(turn.get, _CALL_KEYS))


def read_prompt(cell: Any) -> tuple[list[Message], bool]:
    """A problem's turns, and whether the data gave them as such."""
    stored: list[Any] = []
    # A plain prompt may look like JSON too.
    with contextlib.suppress(UsageError):
        stored = _listed(cell) if holds_turns(cell) else []
    if any(map(_has_calls, stored)) and all(map(_role, stored)):
        return [without(message, *MARKS) for message in read_conversation(stored)], True
    # Roles stay as they are spelled, since stored runs know their data by them.
    turns, is_chat = read_turns(cell)
    if is_chat and stored:
        turns = [turn | _reasoning(raw) for turn, raw in zip(turns, stored, strict=True)]
    return turns, is_chat
