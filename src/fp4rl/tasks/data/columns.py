"""From a row's columns to a problem. A UsageError's message here continues "FILE, row N: "."""

import functools
import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import checked_text, folded, lookup, present, unpacked
from fp4rl.tasks.data.other_columns import joined, other_right_answers, refuse_option_numbers
from fp4rl.tasks.data.turns import Turns, read_turns
from fp4rl.tasks.grading.answers import extract_answer, last_boxed, last_number
from fp4rl.tasks.grading.grader import grade, same_label
from fp4rl.tasks.grading.labels import accepted_answers
from fp4rl.tasks.problem import Problem

_WHOLE_CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "problem", *_WHOLE_CONVERSATIONS)
LABEL_COLUMNS = ("answer", "label", "final_answer", "reward_model.ground_truth", "ground_truth")
UNMARKED_COLUMN = "answer_is_last_number"


class LabelError(UsageError):
    """The built-in graders cannot use these labels, though a reward function might."""


def _is_structured(label: Any) -> bool:
    return isinstance(label, dict) or (
        isinstance(label, list) and any(isinstance(e, dict) or e is None for e in label)
    )


def _label_text(label: Any) -> str:
    if _is_structured(label):
        return json.dumps(label, sort_keys=True, default=str)
    if isinstance(label, list) and len(label) > 1 and all(isinstance(entry, str) for entry in label):
        return checked_text(json.dumps(label, ensure_ascii=False))
    if isinstance(label, list):
        return ", ".join(map(_label_text, label))
    if isinstance(label, float) and math.isnan(label):
        return "NaN"
    if not isinstance(label, str | int | float | Decimal) or label in (math.inf, -math.inf):
        raise UsageError(f"its label is {label!r:.60}, but must be text or a number")
    if (
        isinstance(label, float)
        and label.is_integer()
        and abs(label) < 2**53
        and Decimal(str(label)) == int(label)
    ):
        # A column of whole numbers often turns into floats when it is saved.
        return str(int(label))
    return checked_text(str(label).strip())


def _final_part(text: str) -> str:
    """GSM8K keeps the working and the answer in one column."""
    return text.rpartition("####")[2].strip()


def _gives_away(text: str, label: str | None) -> bool:
    if not label:
        return extract_answer(text) is not None
    number = last_number(text)
    ends = (rf"(?i)(?<!\w){re.escape(answer)}\W*$" for answer in accepted_answers(label))
    return (
        bool(number and grade(number, label))
        or any(re.search(end, text[-400:]) for end in ends)
        or grade(text, label)
    )


class Reading(NamedTuple):
    problem: Problem
    unseen: tuple[str, ...]
    """The columns that are neither shown to the model, nor its label or solution."""
    had_solution_turn: bool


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
        found = lookup(row, self.prompt_names)
        if not found and self.has_environment and not (self.prompt and not present(row, self.prompt_names)):
            return "prompt", [{"role": "user", "content": ""}], True
        if not found and (
            blank := [name for name in present(row, self.prompt_names) if not isinstance(row[name], dict)]
        ):
            raise UsageError(f"its {blank[0]} is empty. Fill it in, or remove the row")
        if not found:
            raise UsageError(
                f"it has no prompt in {', '.join(self.prompt_names)}. Its columns are: {', '.join(row)}. "
                "Name one with --prompt-column"
            )
        name, (messages, is_chat) = found[0][0], read_turns(found[0][1])
        for other, text in found[1:]:
            # A bare question beside the prompt that wraps it is no conflict.
            is_text = isinstance(unpacked(text), str)
            if is_text and not any(text.strip() in turn["content"] for turn in messages):
                raise UsageError(
                    f"{name} and {other} hold different prompts. Choose one with --prompt-column"
                )
        return name, messages, is_chat

    def _label_and_solution(self, row: dict[str, Any]) -> tuple[str | None, str | None, Any]:
        """The third is the label's cell as it stands."""
        solution = next((value for _, value in lookup(row, ("solution",))), None)
        solution = solution[0] if isinstance(solution, list) else solution
        solution = checked_text(solution) if isinstance(solution, str) else None
        found = lookup(row, self.label_names)
        if not found or folded(found[0][0]) == "solution":
            box = last_boxed(solution or "") if found or not self.label else None
            if box or not found:
                return box[1] if box else None, solution, None
        (name, text), *others = ((name, _label_text(value)) for name, value in found)
        for other, rival in others:
            if not same_label(_final_part(text), _final_part(rival)):
                raise UsageError(f"{name} and {other} hold different labels. Choose one with --label-column")
        return _final_part(text), text if "####" in text else solution, unpacked(found[0][1])

    def no_label(self, row: dict[str, Any]) -> str:
        places = self.label or f"{', '.join(LABEL_COLUMNS)}, and no boxed answer in solution"
        return f"it has no label in {places}. Its columns are: {', '.join(row)}. Name one with --label-column"

    def read(self, row: dict[str, Any], is_graded: bool) -> Reading:
        """`is_graded` says that a built-in grader will read the label. A blank one is left to the caller."""
        name, messages, is_chat = self._prompt(row)
        label, solution, cell = self._label_and_solution(row)
        if is_graded and _is_structured(cell):
            raise LabelError(
                f"its label is {cell!r:.60}, but must be text or a number, unless --reward is your own"
            )
        last = messages[-1]["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else None
        is_whole = folded(name) in _WHOLE_CONVERSATIONS
        is_solved = last is not None and (is_whole or not last.strip() or _gives_away(last, label))
        if is_solved:
            messages, solution = messages[:-1], solution or last
            label = label or (None if present(row, self.label_names) else extract_answer(last or ""))
        messages, options, shown = joined(row, messages, name) if self.others else (messages, {}, [])
        if is_graded:
            refuse_option_numbers(label or "", options)
        problem = Problem(
            messages,
            label or "",
            solution,
            {name: value for name, value in row.items() if name != "prompt"},
            is_chat,
            row.get(UNMARKED_COLUMN) is True,
            cell if _is_structured(cell) else None,
            other_right_answers(label or "", options),
        )
        return Reading(problem, _unseen(self, tuple(row), *shown), bool(is_solved and last))

    def problem(self, row: dict[str, Any], needs_label: bool) -> Problem:
        problem = self.read(row, needs_label).problem
        if needs_label and not problem.label:
            raise UsageError(self.no_label(row))
        return problem


@functools.lru_cache(maxsize=256)
def _unseen(columns: Columns, keys: tuple[str, ...], *shown: str) -> tuple[str, ...]:
    known = (*columns.prompt_names, *columns.label_names, "solution", UNMARKED_COLUMN)
    used = {*shown, *present(dict.fromkeys(keys), known)}
    return tuple(key for key in keys if key not in used)
