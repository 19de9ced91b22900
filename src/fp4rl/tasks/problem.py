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
    structured_label: Any = field(default=None, compare=False, repr=False)
    """A label that is a mapping, for reward functions. `label` then holds it as JSON."""
    also_right: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The letter of the option whose text is the label."""

    @property
    def prefill(self) -> str | None:
        """The opening of the assistant's turn, which a response continues."""
        is_open = len(self.messages) > 1 and self.messages[-1]["role"] == "assistant"
        return self.messages[-1]["content"] if is_open else None

    @property
    def prompt(self) -> str | list[dict[str, str]]:
        """In the form that the data gave."""
        return self.messages if self.is_chat else self.messages[-1]["content"]

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        """Equal for problems with the same prompt."""
        return tuple((message["role"], message["content"]) for message in self.messages)
