"""Supervised data whose rows are whole conversations, with their turns and tools in transformers' form.

The message of a UsageError about one row continues "FILE, row N: ".
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fp4rl.chat.tool_calls import Call, Message, Reply
from fp4rl.errors import UsageError
from fp4rl.tasks.data.arithmetic import is_arithmetic
from fp4rl.tasks.data.cells import checked_text, lookup, read_turns
from fp4rl.tasks.data.columns import CONVERSATION_COLUMNS, Columns, LabelError, with_other_columns
from fp4rl.tasks.data.files import Row
from fp4rl.tasks.data.gym import is_gym
from fp4rl.tasks.data.loading import DataSet, read_rows
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings

_TOOL_COLUMNS = ("tools", "functions")
_ROLES = ("system", "user", "assistant", "tool")
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_SYNONYMS = {
    "developer": "system",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_CALL_KEYS = ("tool_calls", "function_call")


class Transcript(NamedTuple):
    row: int
    messages: list[Message]
    tools: list[dict[str, Any]]
    problem: Problem | None
    """What the last turn answers, if the row has a label and no tools."""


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
    decoded = _decoded(what, value) or []
    entries = decoded if isinstance(decoded, list) else [decoded]
    functions = []
    for entry in entries:
        function = _decoded(what, entry) if isinstance(entry, str) else entry
        if isinstance(function, dict):
            function = function.get("function", function)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(f"{what} hold {entry!r:.60}, but each must be a function with a name")
        functions.append(function)
    return functions


def _tools(value: Any) -> list[dict[str, Any]]:
    tools = _functions("its tools", value)
    for tool in tools:
        if isinstance(tool.get("parameters"), str):
            tool["parameters"] = _decoded(f"the parameters of {tool['name']:.60}", tool["parameters"])
    return [{"type": "function", "function": tool} for tool in tools]


def _calls(value: Any) -> list[Call]:
    calls = []
    for function in _functions("a turn's calls", value):
        what = f"the arguments of {function['name']:.60}"
        arguments = function.get("arguments", function.get("parameters"))
        if isinstance(arguments, str):
            arguments = _decoded(what, arguments)
        if not isinstance(arguments, dict | None):
            raise UsageError(f"{what} are {arguments!r:.60}, but must be an object")
        calls.append(Call(function["name"], arguments or {}))
    return calls


def _assistant_message(turn: dict[str, Any], text: str) -> Message:
    if turn.get("weight") not in (None, 1):
        raise UsageError(
            f"an assistant's turn has the weight {turn['weight']!r:.20}, but all are learned alike"
        )
    calls = [call for key in _CALL_KEYS for call in _calls(turn.get(key))]
    message = Reply(text, calls, []).message()
    if isinstance(turn.get("reasoning_content"), str):
        message["reasoning_content"] = checked_text(turn["reasoning_content"])
    return message


def _message(turn: Any) -> Message:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise UsageError(f"it holds {turn!r:.60}, but each turn must have a role and content")
    role = _ROLE_SYNONYMS.get(role.lower(), role.lower())
    content = turn.get("content" if turn.get("role") else "value")
    if role in _CALL_ROLES:
        return Reply("", _calls(content), []).message()
    if content is None:
        content = ""
    is_parts = isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content)
    if role == "tool" and not isinstance(content, str) and not is_parts:
        content = json.dumps(_without_nulls(content), ensure_ascii=False, default=str)
    without_calls = {key: value for key, value in turn.items() if key not in _CALL_KEYS}
    turns, _ = read_turns([without_calls | {"role": role, "content": content}])
    message = turns[0]
    if message["role"] not in _ROLES:
        raise UsageError(f"a turn has the role {role!r:.40}, but must have one of: {', '.join(_ROLES)}")
    if message["role"] == "assistant":
        return _assistant_message(turn, message["content"])
    if message["role"] == "tool" and isinstance(turn.get("name"), str):
        message["name"] = checked_text(turn["name"])
    return message


def _messages(value: Any) -> list[Message]:
    """Calls that are stored as turns of their own join the assistant's turn before them."""
    turns = _decoded("its conversation", value) if isinstance(value, str) else value
    if not isinstance(turns, list):
        raise UsageError(f"its conversation is {value!r:.60}, but must be a list of turns")
    messages: list[Message] = []
    for message in map(_message, turns):
        is_only_calls = "tool_calls" in message and not message["content"]
        if is_only_calls and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _holds_turns(value: Any) -> bool:
    """A table holds them as JSON text."""
    return bool(re.match(r'\s*\[\s*\{\s*"', value)) if isinstance(value, str) else isinstance(value, list)


def _cells(row: dict[str, Any], columns: Columns) -> list[Any]:
    """The conversation in one piece or, as a prompt and a completion, in two. Or nothing."""
    prompts = [value for _, value in lookup(row, (columns.prompt or "prompt",))][:1]
    completions = [value for _, value in lookup(row, ("completion",)) if _holds_turns(value)]
    if prompts and completions:
        prompt = prompts[0] if _holds_turns(prompts[0]) else [{"role": "user", "content": prompts[0]}]
        return [prompt, completions[0]]
    whole = prompts if columns.prompt else [value for _, value in lookup(row, CONVERSATION_COLUMNS)]
    return list(filter(_holds_turns, whole))[:1]


def _problem(row: dict[str, Any], columns: Columns) -> Problem | None:
    with contextlib.suppress(UsageError):
        return columns.problem(row, needs_label=True)
    return None


def _transcript(number: int, row: dict[str, Any], columns: Columns) -> Transcript:
    messages = [message for cell in _cells(row, columns) for message in _messages(cell)]
    if not messages:
        places = columns.prompt or ", ".join(CONVERSATION_COLUMNS)
        raise UsageError(
            f"it has no conversation in {places}, nor a prompt and a completion. Its columns are: {', '.join(row)}"
        )
    stated = dict(lookup(row, _TOOL_COLUMNS))
    tools = [tool for value in stated.values() for tool in _tools(value)] if columns.others else []
    has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    problem = None if tools or has_calls else _problem(row, columns)
    return Transcript(number, messages, tools, problem)


def _is_more_than_a_problem(row: dict[str, Any], columns: Columns) -> bool:
    """Whether to read it as a problem would lose something that its assistant says or sees."""
    cells = _cells(row, columns)
    try:
        _, messages, tools, problem = _transcript(0, row, columns)
    except UsageError:
        # Whichever reading is chosen will name the fault.
        return len(cells) > 1 or (len(cells) == 1 and not _problem(row, columns))
    replies = [message for message in messages if message["role"] == "assistant"]
    if len(cells) > 1 or not replies:
        return bool(replies)
    # A label may also answer a question in another column, or a prompt that holds worked examples.
    if problem and (not problem.is_chat or problem.prefill or messages[-1]["role"] != "assistant"):
        return False
    return len(replies) > 1 or bool(tools) or "tool_calls" in replies[0]


def _with_prompt_settings(
    transcript: Transcript, row: dict[str, Any], settings: PromptSettings
) -> Transcript:
    """What `train` adds to a prompt goes into the turns before the assistant's first."""
    prompt = list(itertools.takewhile(lambda turn: turn["role"] != "assistant", transcript.messages))
    rest = transcript.messages[len(prompt) :]
    if prompt and settings.other_columns:
        others = {name: value for name, value in row.items() if not lookup({name: value}, _TOOL_COLUMNS)}
        prompt = with_other_columns(others, prompt, settings.prompt_column or "").turns
    if prompt:
        prompt = settings.messages(Problem(prompt, ""), for_math=False)
    problem = transcript.problem
    if problem and settings.last_number:
        problem = replace(problem, answer_is_last_number=True)
    return transcript._replace(messages=[*prompt, *rest], problem=problem)


def load_supervised(
    source: str, settings: PromptSettings, notify: Callable[[str], None]
) -> DataSet | list[Transcript]:
    """Single exchanges with labels are problems, also if they are stored as conversations."""
    columns = Columns(settings.prompt_column, settings.label_column, settings.other_columns)

    def rows() -> Iterator[Row]:
        return iter(()) if is_arithmetic(source) or is_gym(source) else read_rows(source, columns)

    if not any(_cells(row, columns) for _, row in itertools.islice(rows(), 1)):
        return settings.load(source, notify=notify)
    if not any(_is_more_than_a_problem(row, columns) for _, row in rows()):
        with contextlib.suppress(LabelError):
            return settings.load(source, notify=notify)
    transcripts = []
    for number, row in rows():
        try:
            transcripts.append(_with_prompt_settings(_transcript(number, row, columns), row, settings))
        except UsageError as error:
            raise UsageError(f"{source}, row {number}: {error}.") from None
    return transcripts
