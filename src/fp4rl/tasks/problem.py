"""One problem."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    messages: list[dict[str, Any]]
    """A conversation, each turn with a `role` and a `content`. Calls and results are in transformers' form."""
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
    tools: Sequence[Mapping[str, Any]] = field(default=(), compare=False, repr=False)
    """The schemas that the row offers the model."""
    template_options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The row's own options for the chat template."""

    @property
    def prefill(self) -> str | None:
        """The opening of the assistant's turn, which a response continues."""
        is_open = len(self.messages) > 1 and self.messages[-1]["role"] == "assistant"
        return self.messages[-1]["content"] if is_open else None

    @property
    def prompt(self) -> str | list[dict[str, Any]]:
        """In the form that the data gave."""
        return self.messages if self.is_chat else self.messages[-1]["content"]

    @property
    def key(self) -> tuple[tuple[str, str], ...]:
        """Equal for problems with the same prompt. Stored runs know their data by it, so it must not change."""
        parts = []
        for message in self.messages:
            parts.append((message["role"], message["content"]))
            for call in message.get("tool_calls", ()):
                parts.append(("tool_call", json.dumps(call["function"], sort_keys=True, ensure_ascii=False)))
        parts += [("tools", json.dumps(tool, sort_keys=True, ensure_ascii=False)) for tool in self.tools]
        return tuple(parts)
