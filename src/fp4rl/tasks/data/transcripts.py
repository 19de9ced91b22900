"""Supervised data whose rows are whole conversations: which rows those are, and which of their turns are learned.

The message of a UsageError about one row continues "FILE, row N: ".
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fp4rl.chat.messages import Message, with_ordered_results, without
from fp4rl.errors import UsageError
from fp4rl.tasks.data.arithmetic import is_arithmetic
from fp4rl.tasks.data.cells import lookup, present
from fp4rl.tasks.data.columns import (
    CONVERSATION_COLUMNS,
    Columns,
    LabelError,
    unseen_columns,
    with_other_columns,
)
from fp4rl.tasks.data.conversations import MARKS, holds_turns, read_conversation, row_options, row_tools
from fp4rl.tasks.data.gym import is_gym
from fp4rl.tasks.data.loading import DataSet, read_rows
from fp4rl.tasks.data.shards import RowNumber, SourceRow
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.prompts import PromptSettings


class Transcript(NamedTuple):
    row: RowNumber
    messages: list[Message]
    learned: list[bool]
    """For each of the assistant's turns, whether it is more than context."""
    tools: list[dict[str, Any]]
    template_options: dict[str, Any]
    problem: Problem | None
    """What the last turn answers, if the row has a label and no tools."""


def _is_learned(message: Message) -> bool:
    """By its marks."""
    is_reply = message["role"] == "assistant"
    is_learned = is_reply
    for key in MARKS:
        if key not in message:
            continue
        value = message[key]
        if key == "train_detail" or value not in (0, 1):
            raise UsageError(
                f"a turn has the {key} {value!r:.20}, but is learned whole or not at all (1 or 0)"
            )
        if key in ("train", "training") and value and not is_reply:
            raise UsageError(
                f"a {message['role']} turn has {key} set, but only the assistant's can be learned"
            )
        if bool(value) == (key == "masked"):
            is_learned = False
    return is_learned


def _as_turns(role: str, cell: Any) -> Any:
    if holds_turns(cell):
        return cell
    return [{"role": role, "content": str(cell) if isinstance(cell, int | float) else cell}]


def _cells(row: dict[str, Any], columns: Columns) -> list[tuple[str, Any]]:
    """By their columns, the conversation in one piece or, as a prompt and a completion, in two. Or nothing."""
    prompts = lookup(row, (columns.prompt or "prompt",))[:1]
    is_problem = bool(present(row, (*columns.label_names, "solution")))
    for name in present(row, ("completion",)):
        completion = row[name]
        is_conversation = holds_turns(completion) and bool(completion)
        is_text = not is_problem and not lookup(row, CONVERSATION_COLUMNS)
        if prompts and (is_conversation or is_text):
            prompt_name, prompt = prompts[0]
            return [(prompt_name, _as_turns("user", prompt)), (name, _as_turns("assistant", completion))]
    whole = prompts if columns.prompt else lookup(row, CONVERSATION_COLUMNS)
    return [(name, cell) for name, cell in whole if holds_turns(cell)][:1]


def _marked_turns(row: dict[str, Any], columns: Columns) -> list[Message]:
    parts = [read_conversation(cell) for _, cell in _cells(row, columns)]
    if not parts:
        places = columns.prompt or ", ".join(CONVERSATION_COLUMNS)
        raise UsageError(
            f"it has no conversation in {places}, nor a prompt and a completion. Its columns are: {', '.join(row)}"
        )
    if len(parts) == 1:
        return parts[0]
    prompt, completion = parts
    context = [without(message, *MARKS) | {"train": False} for message in prompt]
    return with_ordered_results([*context, *completion])


def _problem(row: dict[str, Any], columns: Columns) -> Problem | None:
    with contextlib.suppress(UsageError):
        return columns.problem(row, needs_label=True)
    return None


def _is_plain(reply: Message) -> bool:
    """Whether its text is all there is to it."""
    with contextlib.suppress(UsageError):
        return _is_learned(reply) and not reply.keys() & {"tool_calls", "reasoning_content"}
    return False


def _is_more_than_a_problem(row: dict[str, Any], columns: Columns) -> bool:
    """Whether to read it as a problem would lose something that its assistant says or sees."""
    cells = _cells(row, columns)
    if len(cells) != 1:
        return bool(cells)
    problem = _problem(row, columns)
    try:
        messages = _marked_turns(row, columns)
    except UsageError:
        # Whichever reading is chosen will name the fault.
        return not problem or (problem.is_chat and problem.solution is not None)
    replies = [message for message in messages if message["role"] == "assistant"]
    if not replies:
        return False
    # A label may also answer a question in another column, or a prompt that holds worked examples or calls.
    if problem and (not problem.is_chat or problem.prefill or messages[-1]["role"] != "assistant"):
        return False
    has_own_format = bool(problem and (problem.tools or problem.template_options))
    return len(replies) > 1 or has_own_format or not _is_plain(replies[0])


class _Reader:
    def __init__(self, settings: PromptSettings, columns: Columns) -> None:
        self.settings = settings
        self.columns = columns
        self.unseen: dict[str, None] = {}
        """The columns that no conversation shows."""

    def _with_prompt_settings(self, messages: list[Message], row: dict[str, Any]) -> list[Message]:
        """What `train` adds to a prompt goes into the turns before the assistant's first."""
        prompt = list(itertools.takewhile(lambda turn: turn["role"] != "assistant", messages))
        rest = messages[len(prompt) :]
        shown = [name for name, _ in _cells(row, self.columns)]
        if prompt and self.columns.others:
            whole = with_other_columns(row, prompt, self.columns.prompt or "")
            prompt = whole.turns
            shown += whole.shown
        self.unseen |= dict.fromkeys(unseen_columns(self.columns, tuple(row), *shown))
        if prompt:
            prompt = self.settings.messages(Problem(prompt, ""), for_math=False)
        return [*prompt, *rest]

    def transcript(self, number: RowNumber, row: dict[str, Any]) -> Transcript:
        marked = _marked_turns(row, self.columns)
        verdicts = [(message["role"], _is_learned(message)) for message in marked]
        learned = [is_learned for role, is_learned in verdicts if role == "assistant"]
        messages = self._with_prompt_settings([without(message, *MARKS) for message in marked], row)
        tools = row_tools(row) if self.columns.others else []
        options = row_options(row) if self.columns.others else {}
        has_calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        ends_in_context = learned[-1:] == [False]
        problem = None if tools or has_calls or ends_in_context else _problem(row, self.columns)
        if problem and self.settings.last_number:
            problem = replace(problem, answer_is_last_number=True)
        return Transcript(number, messages, learned, tools, options, problem)


def load_supervised(
    source: str, settings: PromptSettings, notify: Callable[[str], None]
) -> DataSet | list[Transcript]:
    """Single exchanges with labels are problems, also if they are stored as conversations."""
    columns = Columns(settings.prompt_column, settings.label_column, settings.other_columns)

    def rows() -> Iterator[SourceRow]:
        return iter(()) if is_arithmetic(source) or is_gym(source) else read_rows(source, columns)

    if not any(_cells(row, columns) for _, row in itertools.islice(rows(), 1)):
        return settings.load(source, notify=notify)
    if not any(_is_more_than_a_problem(row, columns) for _, row in rows()):
        with contextlib.suppress(LabelError):
            return settings.load(source, notify=notify)
    reader = _Reader(settings, columns)
    transcripts = []
    for number, row in rows():
        try:
            transcripts.append(reader.transcript(number, row))
        except UsageError as error:
            raise UsageError(f"{source}, row {number}: {error}.") from None
    if reader.unseen:
        notify(f"{source}: The model never sees these columns: {', '.join(reader.unseen):.400}.")
    return transcripts
