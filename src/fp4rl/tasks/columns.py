"""From a row's columns to a problem. A UsageError's message here continues "FILE, row N: "."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.answers import last_boxed
from fp4rl.tasks.files import MOST_ROW_BYTES, WrittenNumber
from fp4rl.tasks.grading import same_label
from fp4rl.tasks.problem import Problem

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
LABEL_COLUMNS = ("answer", "label", "final_answer", "reward_model.ground_truth", "ground_truth")
UNMARKED_COLUMN = "answer_is_last_number"


def _folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


@functools.lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """For each name that a row with these keys may hold: its key, and what is left of a dotted name."""
    found = []
    for name in names:
        head, _, rest = name.partition(".")
        for wanted, left in dict.fromkeys([(name, ""), (head, rest)]):
            found += [(key, left) for key in keys if _folded(key) == _folded(wanted)]
    return found


def lookup(row: Any, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """The named columns that hold anything. Ignores letter case, and follows dots into nested columns."""
    found = []
    for key, rest in _spellings(tuple(row), names) if isinstance(row, dict) else ():
        value = row[key]
        if rest:
            found += [(f"{key}.{inner}", held) for inner, held in lookup(_unpacked(value), (rest,))]
        elif value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            found.append((key, value))
    return found


def _unpacked(value: Any) -> Any:
    """A table holds a conversation or a nested column as JSON text."""
    if isinstance(value, str) and value.startswith(('[{"', '{"')):
        try:
            return json.loads(value, parse_float=WrittenNumber.of)
        except (ValueError, RecursionError):
            pass
    return value


def _checked_text(text: str) -> str:
    if len(text) > MOST_ROW_BYTES:
        raise UsageError(f"it is over the limit of {MOST_ROW_BYTES >> 20} MiB a row")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            "it holds half of a surrogate pair, which is not text. Fix or remove the row"
        ) from None
    return text


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in value
    )


def _messages(prompt: Any) -> tuple[list[dict[str, str]], bool]:
    """The turns, and whether the data gave them as such."""
    if _is_conversation(turns := _unpacked(prompt)):
        return [{"role": turn["role"], "content": _checked_text(turn["content"])} for turn in turns], True
    if isinstance(prompt, bool) or not isinstance(prompt, str | int | WrittenNumber):
        raise UsageError(
            f"its prompt is {prompt!r:.60}, but must be text, or a list of turns with a role and content"
        )
    return [{"role": "user", "content": _checked_text(str(prompt))}], False


def _label_text(label: Any) -> str:
    if isinstance(label, list):
        return ", ".join(map(_label_text, label))
    if not isinstance(label, str | int | float | Decimal) or (
        isinstance(label, float) and not math.isfinite(label)
    ):
        raise UsageError(f"its label is {label!r:.60}, but must be text or a number")
    if (
        isinstance(label, float)
        and label.is_integer()
        and abs(label) < 2**53
        and Decimal(str(label)) == int(label)
    ):
        # A column of whole numbers often turns into floats when it is saved.
        return str(int(label))
    return _checked_text(str(label).strip())


def _final_part(text: str) -> str:
    """GSM8K keeps the working and the answer in one column."""
    return text.rpartition("####")[2].strip()


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, if any."""

    prompt: str | None = None
    label: str | None = None

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return (self.prompt,) if self.prompt else PROMPT_COLUMNS

    @property
    def label_names(self) -> tuple[str, ...]:
        return (self.label,) if self.label else LABEL_COLUMNS

    def is_prompt(self, name: str) -> bool:
        return _folded(name) in map(_folded, self.prompt_names)

    def _prompt(self, row: Mapping[str, Any]) -> tuple[str, list[dict[str, str]], bool]:
        found = lookup(row, self.prompt_names)
        if not found:
            raise UsageError(
                f"it has no prompt in {', '.join(self.prompt_names)}. Its columns are: {', '.join(row)}. "
                "Name one with --prompt-column"
            )
        name, (messages, is_chat) = found[0][0], _messages(found[0][1])
        for other, text in found[1:]:
            # A bare question beside the prompt that wraps it is no conflict.
            if isinstance(text, str) and not any(text.strip() in turn["content"] for turn in messages):
                raise UsageError(
                    f"{name} and {other} hold different prompts. Choose one with --prompt-column"
                )
        return name, messages, is_chat

    def _label_and_solution(self, row: Mapping[str, Any]) -> tuple[str | None, str | None]:
        solution = next((value for _, value in lookup(row, ("solution",))), None)
        solution = solution[0] if isinstance(solution, list) else solution
        solution = _checked_text(solution) if isinstance(solution, str) else None
        found = lookup(row, self.label_names)
        if not found or _folded(found[0][0]) == "solution":
            box = last_boxed(solution or "") if found or not self.label else None
            if box or not found:
                return box[1] if box else None, solution
        (name, text), *others = ((name, _label_text(value)) for name, value in found)
        for other, rival in others:
            if not same_label(_final_part(text), _final_part(rival)):
                raise UsageError(f"{name} and {other} hold different labels. Choose one with --label-column")
        return _final_part(text), text if "####" in text else solution

    def problem(self, row: Mapping[str, Any], needs_label: bool) -> Problem:
        name, messages, is_chat = self._prompt(row)
        label, solution = self._label_and_solution(row)
        if needs_label and not label:
            places = self.label or f"{', '.join(LABEL_COLUMNS)}, and no boxed answer in solution"
            raise UsageError(
                f"it has no label in {places}. Its columns are: {', '.join(row)}. Name one with --label-column"
            )
        if _folded(name) == "messages" and len(messages) > 1 and messages[-1]["role"] == "assistant":
            # A finished conversation: its last turn is the solution, and must not be shown to the model.
            messages, solution = messages[:-1], solution or messages[-1]["content"]
        columns = {name: value for name, value in row.items() if name != "prompt"}
        return Problem(messages, label or "", solution, columns, is_chat, row.get(UNMARKED_COLUMN) is True)
