"""From a row's columns to a problem."""

from collections.abc import Mapping
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.problem import Problem


def to_problem(row: Mapping[str, Any], needs_label: bool) -> Problem:
    name = next((name for name in ("prompt", "question", "problem", "messages") if row.get(name)), None)
    if name is None:
        raise UsageError("has no prompt")
    prompt = row[name]
    label = row.get("answer", row.get("label", (row.get("reward_model") or {}).get("ground_truth", "")))
    solution = row.get("solution")
    if "####" in str(label):
        solution, label = label, label.rpartition("####")[2].strip()
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    columns = {key: value for key, value in row.items() if key != "prompt"}
    return Problem(messages, str(label), solution, columns, is_chat=not isinstance(prompt, str))
