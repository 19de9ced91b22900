"""Why a run learned nothing, from its metrics. GRPO learns only from groups whose rewards differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Row = Mapping[str, Any]


def has_signal(row: Row, settings: Mapping[str, Any]) -> bool:
    """Whether a step had something to learn from."""
    if settings.get("teacher") and settings.get("teacher_weight"):
        return True
    is_all_masked = settings.get("mask_truncated") and row.get("grad_norm") == 0
    return row.get("groups_with_signal") != 0 and not is_all_masked


def _known(rows: Sequence[Row], name: str) -> np.ndarray:
    values = np.array([row.get(name) for row in rows], dtype=float)
    return values[np.isfinite(values)]


def _mean(rows: Sequence[Row], name: str) -> float:
    values = _known(rows, name)
    return float(values.mean()) if len(values) else 0.0


def no_signal_cause(rows: Sequence[Row], settings: Mapping[str, Any]) -> str | None:
    """Sentences with the cause and its cure, or None if a step had signal."""
    if not rows or any(has_signal(row, settings) for row in rows):
        return None
    limit = settings.get("max_new_tokens")
    truncated = _mean(rows, "truncated_share")
    rewards = _known(rows, "reward")
    are_equal = len(rewards) > 0 and rewards.min() == rewards.max()
    if any(row.get("groups_with_signal") for row in rows):
        return (
            f"The responses that differ in reward were cut off at {limit} tokens, and --mask-truncated leaves them "
            "out. Raise --max-new-tokens."
        )
    if len(rewards) == 0:
        return "The reward was None for every response. Check that it applies to these problems."
    if are_equal and rewards[0] == 1:
        return "Every response got the reward 1, so the model solves these problems already. Use harder ones."
    if truncated >= 0.5:
        return (
            f"{truncated:.0%} of the responses were cut off at {limit} tokens, before they could answer. Raise "
            "--max-new-tokens. If the model never stops, as base models do, add --stop or --no-chat-template."
        )
    if (missing := _mean(rows, "answer_missing_share")) >= 0.5:
        return (
            f"The grader found no answer in {missing:.0%} of the responses. Ask for a format with --instruction, or "
            "add --last-number."
        )
    if are_equal:
        return (
            f"Every response got the reward {rewards[0]:g}. Read some in samples.jsonl, and check the labels and the "
            "reward. If they are right, the problems are too hard: use easier ones, or `fp4rl warmstart`."
        )
    return "Within each group, all responses got the same reward. Raise --group-size or --temperature."
