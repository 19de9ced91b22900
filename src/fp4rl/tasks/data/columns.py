"""From a row's columns to a problem. A UsageError's message here continues "FILE, row N: "."""

import functools
import json
import math
import re
import string
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from fp4rl.chat.messages import reasoning_block
from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import (
    Turns,
    checked_text,
    folded,
    lookup,
    present,
    unpacked,
    with_user_text,
)
from fp4rl.tasks.data.conversations import OPTIONS_COLUMN, TOOL_COLUMNS, read_prompt, row_options, row_tools
from fp4rl.tasks.grading.answers import (
    accepted_answers,
    extract_answer,
    last_boxed,
    last_number,
    written_list,
)
from fp4rl.tasks.grading.grader import grade, same_label
from fp4rl.tasks.problem import Problem

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "problem", *CONVERSATION_COLUMNS)
LABEL_COLUMNS = ("answer", "label", "final_answer", "reward_model.ground_truth", "ground_truth")
UNMARKED_COLUMN = "answer_is_last_number"
_SYSTEM_COLUMNS = ("system", "system_prompt")
_CONTEXT_COLUMNS = ("body", "context", "passage")
_OPTION_COLUMNS = ("options", "choices")
_UNSUPPORTED_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_FORMAT_COLUMNS = (*TOOL_COLUMNS, OPTIONS_COLUMN)
_OWN_LETTER = re.compile(r"\(?([A-Za-z]) ?[).:]\s*")
_WITHOUT_THEM = "To read the prompt and the label alone, add --no-other-columns"


class LabelError(UsageError):
    """The built-in graders cannot use these labels, though a reward function might."""


# verl's layout, which DAPO's set has, keeps these beside each problem. They are never part of it.
_BOOKKEEPING = ("data_source", "ability", "extra_info")


class ParsedRow(NamedTuple):
    problem: Problem
    unseen: tuple[str, ...]
    """The columns that are neither shown to the model, nor its label or solution."""
    had_solution_turn: bool


class WholePrompt(NamedTuple):
    turns: Turns
    options: dict[str, str]
    """Each option's text, by its letter."""
    shown: list[str]
    """The other columns that the turns show."""


class _Label(NamedTuple):
    text: str | None
    solution: str | None
    cell: Any = None
    """As it stands in the row."""


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, if any."""

    prompt: str | None = None
    label: str | None = None
    others: bool = True
    """Whether columns such as `system` and `options` are part of the problem."""
    has_environment: bool = False
    """Its reset may write the prompt, so that a row needs none."""

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else PROMPT_COLUMNS

    @property
    def label_names(self) -> tuple[str, ...]:
        return (self.label,) if self.label else LABEL_COLUMNS

    def is_prompt(self, name: str) -> bool:
        return folded(name) in map(folded, self.prompt_names)

    def _prompt(self, row: dict[str, Any]) -> tuple[str, Turns, bool]:
        """Its column, its turns, and whether the data gave them as turns."""
        found = lookup(row, self.prompt_names)
        if not found:
            self._require_optional_prompt(row)
            return "prompt", [{"role": "user", "content": ""}], True
        name, cell = found[0]
        messages, is_chat = read_prompt(cell)
        for other, text in found[1:]:
            # A bare question beside the prompt that wraps it is no conflict.
            is_text = isinstance(unpacked(text), str)
            if is_text and not any(text.strip() in turn["content"] for turn in messages):
                raise UsageError(
                    f"{name} and {other} hold different prompts. Choose one with --prompt-column"
                )
        return name, messages, is_chat

    def _require_optional_prompt(self, row: dict[str, Any]) -> None:
        """For a row without a prompt."""
        names = present(row, self.prompt_names)
        lacks_named_column = self.prompt and not names
        if self.has_environment and not lacks_named_column:
            return
        blank = [name for name in names if not isinstance(row[name], dict)]
        if blank:
            raise UsageError(f"its {blank[0]} is empty. Fill it in, or remove the row")
        raise UsageError(
            f"it has no prompt in {', '.join(self.prompt_names)}. Its columns are: {', '.join(row)}. "
            "Name one with --prompt-column"
        )

    def _label(self, row: dict[str, Any]) -> _Label:
        solution = _solution(row)
        found = lookup(row, self.label_names)
        if not found:
            box = None if self.label else last_boxed(solution or "")
            return _Label(box[1] if box else None, solution)
        name, cell = found[0]
        if folded(name) == "solution" and (box := last_boxed(solution or "")):
            return _Label(box[1], solution)
        text = _label_text(cell)
        rivals = [(other, _label_text(value)) for other, value in found[1:]]
        for other, rival in rivals:
            if not same_label(_final_part(text), _final_part(rival)):
                raise UsageError(f"{name} and {other} hold different labels. Choose one with --label-column")
        if "####" in text:
            solution = text
        return _Label(_final_part(text), solution, unpacked(cell))

    def no_label(self, row: dict[str, Any]) -> str:
        places = self.label or f"{', '.join(LABEL_COLUMNS)}, and no boxed answer in solution"
        return f"it has no label in {places}. Its columns are: {', '.join(row)}. Name one with --label-column"

    def read(self, row: dict[str, Any], is_graded: bool) -> ParsedRow:
        """`is_graded` says that a built-in grader will read the label. A blank one is left to the caller."""
        name, messages, is_chat = self._prompt(row)
        label, solution, cell = self._label(row)
        if is_graded and _is_structured(cell):
            raise LabelError(
                f"its label is {cell!r:.60}, but must be text or a number, unless --reward is your own"
            )
        solution_turn = _solution_turn(messages, name, label)
        if solution_turn is not None:
            reasoning = messages[-1].get("reasoning_content")
            messages = messages[:-1]
            solution = solution or (
                reasoning_block(reasoning) + solution_turn if reasoning else solution_turn
            )
            if not label and not present(row, self.label_names):
                label = extract_answer(solution_turn)
        label = label or ""
        whole = with_other_columns(row, messages, name) if self.others else WholePrompt(messages, {}, [])
        if is_graded:
            _refuse_option_numbers(label, whole.options)
        tools, template_options = _own_format(row) if self.others else ([], {})
        problem = Problem(
            whole.turns,
            label,
            solution,
            columns={column: value for column, value in row.items() if column != "prompt"},
            is_chat=is_chat,
            answer_is_last_number=row.get(UNMARKED_COLUMN) is True,
            structured_label=cell if _is_structured(cell) else None,
            also_right=_letters_of(label, whole.options),
            tools=tools,
            template_options=template_options,
        )
        return ParsedRow(problem, unseen_columns(self, tuple(row), *whole.shown), bool(solution_turn))

    def problem(self, row: dict[str, Any], needs_label: bool) -> Problem:
        problem = self.read(row, needs_label).problem
        if needs_label and not problem.label:
            raise UsageError(self.no_label(row))
        return problem


@functools.lru_cache(maxsize=256)
def unseen_columns(columns: Columns, keys: tuple[str, ...], *shown: str) -> tuple[str, ...]:
    known = (*columns.prompt_names, *columns.label_names, "solution", UNMARKED_COLUMN, *_BOOKKEEPING)
    used = {*shown, *present(dict.fromkeys(keys), known)}
    return tuple(key for key in keys if key not in used)


def _own_format(row: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Its tools, and its options for the chat template."""
    try:
        return row_tools(row), row_options(row)
    except UsageError as error:
        raise UsageError(f"{error}. {_WITHOUT_THEM}") from None


def _solution(row: dict[str, Any]) -> str | None:
    found = lookup(row, ("solution",))
    if not found:
        return None
    _, solution = found[0]
    if isinstance(solution, list):
        solution = solution[0]
    return checked_text(solution) if isinstance(solution, str) else None


def _is_structured(label: Any) -> bool:
    if isinstance(label, list):
        return any(isinstance(entry, dict | None) for entry in label)
    return isinstance(label, dict)


def _label_text(label: Any) -> str:
    if isinstance(label, str):
        return checked_text(label.strip())
    if _is_structured(label):
        return json.dumps(label, sort_keys=True, default=str)
    if isinstance(label, list) and len(label) > 1 and all(isinstance(entry, str) for entry in label):
        return checked_text(json.dumps(label, ensure_ascii=False))
    if isinstance(label, list):
        return ", ".join(map(_label_text, label))
    if isinstance(label, float) and math.isnan(label):
        return "NaN"
    if not isinstance(label, int | float | Decimal) or label in (math.inf, -math.inf):
        raise UsageError(f"its label is {label!r:.60}, but must be text or a number")
    is_small_whole = isinstance(label, float) and label.is_integer() and abs(label) < 2**53
    if is_small_whole and Decimal(str(label)) == int(label):
        # A column of whole numbers often turns into floats when it is saved.
        return str(int(label))
    return checked_text(str(label))


def _final_part(text: str) -> str:
    """GSM8K keeps the working and the answer in one column."""
    return text.rpartition("####")[2].strip()


def _gives_away(text: str, label: str | None) -> bool:
    if not label:
        return extract_answer(text) is not None
    number = last_number(text)
    if number and grade(number, label):
        return True
    endings = [rf"(?i)(?<!\w){re.escape(answer)}\W*$" for answer in accepted_answers(label)]
    return any(re.search(ending, text[-400:]) for ending in endings) or grade(text, label)


def _solution_turn(messages: Turns, column: str, label: str | None) -> str | None:
    """The text of a last turn of the assistant's, unless it is an opening that the model is to continue."""
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        return None
    text: str = messages[-1]["content"]
    is_finished = folded(column) in CONVERSATION_COLUMNS or "tool_calls" in messages[-1]
    if is_finished or not text.strip() or _gives_away(text, label):
        return text
    return None


def with_other_columns(row: dict[str, Any], turns: Turns, prompt_column: str) -> WholePrompt:
    """Adds the columns that belong to a prompt's problem: a system turn, a context, and options to choose from."""
    # These reach the model through the chat template.
    shown = [name for name, _ in lookup(row, _FORMAT_COLUMNS)]
    found = lookup(row, (*_UNSUPPORTED_COLUMNS, *_SYSTEM_COLUMNS, *_CONTEXT_COLUMNS, *_OPTION_COLUMNS))
    if not found:
        return WholePrompt(turns, {}, shown)
    others = {
        name: value for name, value in found if name != prompt_column and value not in ("[]", "null", {})
    }
    if unsupported := lookup(others, _UNSUPPORTED_COLUMNS):
        name, _ = unsupported[0]
        raise UsageError(f"it has the column {name}, but only text prompts are supported. {_WITHOUT_THEM}")

    for name, value in lookup(others, _SYSTEM_COLUMNS):
        if isinstance(value, str) and all(turn["role"] != "system" for turn in turns):
            turns = [{"role": "system", "content": checked_text(value)}, *turns]
        if any(turn["content"] == value for turn in turns):
            shown.append(name)

    text = "\n".join(turn["content"] for turn in turns)
    for name, value in reversed(lookup(others, _CONTEXT_COLUMNS)):
        parts = value if isinstance(value, list) else [value]
        if all(isinstance(part, str) for part in parts):
            missing = [checked_text(part.strip()) for part in parts if part.strip() not in text]
            turns = with_user_text(turns, before="\n\n".join(missing))
            shown.append(name)

    options = {}
    if choices := lookup(others, _OPTION_COLUMNS):
        name, value = choices[0]
        options = _options_by_letter(value)
        if options:
            written = "\n".join(f"{letter}. {option}" for letter, option in options.items())
        elif isinstance(value, str):
            written = value.strip()
        else:
            raise UsageError(f"its {name} are {value!r:.60}, but must be a list of texts. {_WITHOUT_THEM}")
        if written not in text and not (options and _lists_options(text, options)):
            turns = with_user_text(turns, after=checked_text(written))
        shown.append(name)
    return WholePrompt(turns, options, shown)


def _without_own_letters(entries: list[Any]) -> list[Any]:
    """If they start with A, B, C and so on."""
    texts = []
    for letter, entry in zip(string.ascii_uppercase, entries, strict=False):
        mark = _OWN_LETTER.match(entry) if isinstance(entry, str) else None
        if not mark or mark[1].upper() != letter:
            return entries
        texts.append(entry[mark.end() :])
    return texts


def _letters_and_texts(value: Any) -> list[tuple[Any, Any]]:
    """For the layouts of options that published sets use."""
    if isinstance(value, dict):
        if isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
            return list(zip(value["label"], value["text"], strict=False))
        return list(value.items())
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return [(entry.get("label"), entry.get("text")) for entry in value]
    if isinstance(value, list) and len(value) <= len(string.ascii_uppercase):
        return list(zip(string.ascii_uppercase, _without_own_letters(value), strict=False))
    return []


def _options_by_letter(cell: Any) -> dict[str, str]:
    """Empty if the cell is no list of options."""
    value = unpacked(cell)
    if isinstance(value, str):
        value = written_list(value)
    # Parquet fills the options that a row lacks with nulls.
    filled = [(letter, text) for letter, text in _letters_and_texts(value) if text is not None]
    if not all(isinstance(part, str | int | float) for pair in filled for part in pair):
        return {}
    return {str(letter): checked_text(str(text).strip()) for letter, text in filled}


def _lists_options(text: str, options: dict[str, str]) -> bool:
    """Their texts alone could be there by chance, as numbers often are."""
    return all(
        re.search(rf"(?i)(?<!\w){re.escape(letter)} ?[).:\]}}][^\w]{{0,8}}{re.escape(option)}", text)
        for letter, option in options.items()
    )


def _letters_of(label: str, options: dict[str, str]) -> tuple[str, ...]:
    """Those of the options whose text is the label."""
    return tuple(letter for letter, text in options.items() if text == label and label not in options)


def _refuse_option_numbers(label: str, options: dict[str, str]) -> None:
    is_place = options and re.fullmatch(r"\d{1,2}", label) and int(label) <= len(options)
    if is_place and label not in (*options, *options.values()):
        raise UsageError(
            f"its label {label} is none of its options, and may count them from 0 or from 1. Write the option's letter"
        )
