"""Supervised data whose rows are whole conversations."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fp4rl.chat.tool_calls import Message
from fp4rl.errors import UsageError
from fp4rl.tasks.data.arithmetic import is_arithmetic
from fp4rl.tasks.data.cells import lookup
from fp4rl.tasks.data.columns import Columns, LabelError
from fp4rl.tasks.data.files import Row
from fp4rl.tasks.data.gym import is_gym
from fp4rl.tasks.data.loading import DataSet, read_rows
from fp4rl.tasks.data.other_columns import joined
from fp4rl.tasks.data.transcript_turns import read_messages, read_tools
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings

_WHOLE, _TOOLS = ("messages", "conversations", "conversation"), ("tools", "functions")


class Transcript(NamedTuple):
    row: int
    messages: list[Message]
    tools: list[dict[str, Any]]
    problem: Problem | None
    """What the last turn answers, if the row has a label and no tools."""


def _holds_turns(value: Any) -> bool:
    """A table holds them as JSON text."""
    return bool(re.match(r'\s*\[\s*\{\s*"', value)) if isinstance(value, str) else isinstance(value, list)


def _cells(row: dict[str, Any], columns: Columns) -> list[Any]:
    """The conversation in one piece or, as a prompt and a completion, in two. Or nothing."""
    prompts = [value for _, value in lookup(row, (columns.prompt or "prompt",))][:1]
    completions = [value for _, value in lookup(row, ("completion",)) if _holds_turns(value)]
    if prompts and completions:
        return [
            prompts[0] if _holds_turns(prompts[0]) else [{"role": "user", "content": prompts[0]}],
            completions[0],
        ]
    whole = prompts if columns.prompt else [value for _, value in lookup(row, _WHOLE)]
    return list(filter(_holds_turns, whole))[:1]


def _problem(row: dict[str, Any], columns: Columns) -> Problem | None:
    with contextlib.suppress(UsageError):
        return columns.problem(row, needs_label=True)
    return None


def _transcript(number: int, row: dict[str, Any], columns: Columns) -> Transcript:
    messages = [message for cell in _cells(row, columns) for message in read_messages(cell)]
    if not messages:
        raise UsageError(
            f"it has no conversation in {columns.prompt or ', '.join(_WHOLE)}, nor a prompt and a completion. Its "
            f"columns are: {', '.join(row)}"
        )
    stated = dict(lookup(row, _TOOLS))
    tools = [tool for value in stated.values() for tool in read_tools(value)] if columns.others else []
    has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    return Transcript(number, messages, tools, None if tools or has_calls else _problem(row, columns))


def _is_more_than_a_problem(row: dict[str, Any], columns: Columns) -> bool:
    """Whether to read it as a problem would lose something that its assistant says or sees."""
    try:
        _, messages, tools, problem = _transcript(0, row, columns)
    except UsageError:
        # Whichever reading is chosen will name the fault.
        return len(_cells(row, columns)) > 1 or (bool(_cells(row, columns)) and not _problem(row, columns))
    replies = [message for message in messages if message["role"] == "assistant"]
    if len(_cells(row, columns)) > 1 or not replies:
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
    rest, problem = transcript.messages[len(prompt) :], transcript.problem
    if prompt and settings.other_columns:
        others = {name: value for name, value in row.items() if not lookup({name: value}, _TOOLS)}
        prompt = joined(others, prompt, settings.prompt_column or "")[0]
    prompt = prompt and settings.messages(Problem(prompt, ""), for_math=False)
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
