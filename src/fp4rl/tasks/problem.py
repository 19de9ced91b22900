"""One problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    messages: list[dict[str, str]]
    """A conversation, each turn with a `role` and a `content`."""
    label: str
    solution: str | None = field(default=None, compare=False)
    """A worked answer, where the data has one."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row's other columns, which reward functions receive."""
    is_chat: bool = field(default=False, compare=False, repr=False)
    """Whether the data gave a conversation rather than plain text."""
    answer_is_last_number: bool = field(default=False, compare=False, repr=False)
    """Whether a response needs no `Answer:` or similar mark."""

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        """Equal for problems with the same prompt."""
        return tuple((message["role"], message["content"]) for message in self.messages)
