"""From a row's columns to a problem."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.answers import last_boxed
from fp4rl.tasks.problem import Problem

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
LABEL_COLUMNS = ("answer", "label", "final_answer", "reward_model.ground_truth", "ground_truth")


def _lookup(row: Any, name: str) -> Any:
    """Ignores letter case, and follows dots into nested columns."""
    for part in name.split("."):
        if not isinstance(row, Mapping):
            return None
        row = (
            row[part] if part in row else next((v for k, v in row.items() if k.strip().lower() == part), None)
        )
    return row


def _first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    values = (_lookup(row, name) for name in names)
    return next(
        (v for v in values if v is not None and v != [] and not (isinstance(v, str) and not v.strip())), None
    )


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            "it holds half of a surrogate pair, which is not text. Fix or remove the row"
        ) from None
    return text


def _messages(prompt: Any) -> list[dict[str, str]]:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(turns, list) or not all(
        isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
        for turn in turns
    ):
        raise UsageError(
            f"its prompt is {prompt!r:.60}, but must be text, or a list of turns with a role and content"
        )
    return [{"role": turn["role"], "content": _checked_text(turn["content"])} for turn in turns]


def _label_text(label: Any) -> str:
    if isinstance(label, list):
        return ", ".join(map(_label_text, label))
    if isinstance(label, Mapping) or label is None or (isinstance(label, float) and not math.isfinite(label)):
        raise UsageError(f"its label is {label!r:.60}, but must be text or a number")
    return _checked_text(str(label).strip())


def _label_and_solution(row: Mapping[str, Any]) -> tuple[str | None, str | None]:
    label, solution = _first(row, LABEL_COLUMNS), _first(row, ["solution"])
    solution = solution[0] if isinstance(solution, list) else solution
    solution = _checked_text(solution) if isinstance(solution, str) else None
    if label is None:
        box = last_boxed(solution or "")
        return box[1] if box else None, solution
    text = _label_text(label)
    # GSM8K keeps the working and the answer in one column.
    return (text.rpartition("####")[2].strip(), text) if "####" in text else (text, solution)


def to_problem(row: Mapping[str, Any], needs_label: bool) -> Problem:
    """A UsageError's message continues "FILE, row N: "."""
    prompt = _first(row, PROMPT_COLUMNS)
    if prompt is None:
        raise UsageError(
            f"it has no prompt in {', '.join(PROMPT_COLUMNS)}. Its columns are: {', '.join(row)}"
        )
    messages = _messages(prompt)
    label, solution = _label_and_solution(row)
    if needs_label and not label:
        raise UsageError(
            f"it has no label in {', '.join(LABEL_COLUMNS)}, and no boxed answer in solution. "
            f"Its columns are: {', '.join(row)}"
        )
    if prompt is _lookup(row, "messages") and len(messages) > 1 and messages[-1]["role"] == "assistant":
        # A finished conversation: its last turn is the solution, and must not be shown to the model.
        messages, solution = messages[:-1], solution or messages[-1]["content"]
    columns = {name: value for name, value in row.items() if name != "prompt"}
    return Problem(messages, label or "", solution, columns, is_chat=not isinstance(prompt, str))
