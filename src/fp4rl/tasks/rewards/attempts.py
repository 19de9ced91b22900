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
    def joined(cls, parts: Sequence["Rewards"]) -> "Rewards":
        """Time-outs add up. Every other metric is a mean over responses."""
        metrics = {}
        for name in dict.fromkeys(name for part in parts for name in part.metrics):
            logged = [(part.metrics[name], len(part.values)) for part in parts if name in part.metrics]
            mean = sum(value * count for value, count in logged) / sum(count for _, count in logged)
            metrics[name] = sum(value for value, _ in logged) if name == "grader_timeouts" else mean
        extras = {
            name: [entry for part in parts for entry in part.extras.get(name, [None] * len(part.values))]
            for name in dict.fromkeys(name for part in parts for name in part.extras)
        }
        each = {
            name: [v for part in parts for v in part.parts[name]]
            for name in (parts[0].parts if parts else ())
        }
        return cls([value for part in parts for value in part.values], metrics, extras, each)


Reward = Callable[[Sequence[Attempt], int, int], Rewards]
"""Takes the attempts, the steps done and the steps planned."""
