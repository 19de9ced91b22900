"""What a reward is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp4rl.errors import UsageError
from fp4rl.tasks.problem import Problem


class RewardError(UsageError):
    """A reward function failed, or returned something that is no reward."""


class Attempt(NamedTuple):
    problem: Problem
    text: str
    token_ids: list[int]
    finished: bool
    is_reasoning: bool = False
    """Whether the prompt opened the reasoning, which the response must then close."""
    turns: Sequence[dict[str, Any]] = ()
    """A dialogue's messages after its prompt. `text` is then the content of the last."""
    scores: Sequence["Rewards"] = ()
    """Its rewards that were computed beside its environment."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.turns) or [{"role": "assistant", "content": self.text}]


@dataclass
class Rewards:
    values: list[float]
    """NaN where the function returned None."""
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    """Columns that the function logged, one entry a response."""
    parts: dict[str, list[float]] = field(default_factory=dict)
    """Each of several rewards, before its weight."""

    @classmethod
    def joined(cls, batches: Sequence["Rewards"]) -> "Rewards":
        """The rewards of several batches of responses, one after another."""
        values = [value for batch in batches for value in batch.values]
        metric_names = dict.fromkeys(name for batch in batches for name in batch.metrics)
        metrics = {name: _joined_metric(name, batches) for name in metric_names}
        extra_names = dict.fromkeys(name for batch in batches for name in batch.extras)
        extras: dict[str, list[Any]] = {name: [] for name in extra_names}
        parts: dict[str, list[float]] = {name: [] for name in batches[0].parts} if batches else {}
        for batch in batches:
            for name, column in extras.items():
                column.extend(batch.extras.get(name, [None] * len(batch.values)))
            for name, part in parts.items():
                part.extend(batch.parts[name])
        return cls(values, metrics, extras, parts)


def _joined_metric(name: str, batches: Sequence[Rewards]) -> float:
    """Time-outs add up. Every other metric is a mean over responses."""
    reporting = [batch for batch in batches if name in batch.metrics]
    if name == "grader_timeouts":
        return sum(batch.metrics[name] for batch in reporting)
    total = sum(batch.metrics[name] * len(batch.values) for batch in reporting)
    return total / sum(len(batch.values) for batch in reporting)


Reward = Callable[[Sequence[Attempt], int, int], Rewards]
"""Takes the attempts, the steps done and the steps planned."""
