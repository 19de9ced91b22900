"""A chat request's messages and tools, from OpenAI's form to that of a chat template."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import Field, field_validator, model_validator

from fp4rl.chat.messages import Call, assistant_turn
from fp4rl.serving.fields import Strict


class _Function(Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False
    """Clients set it by default. Decoding is not constrained either way."""


class _Tool(Strict):
    type: Literal["function"]
    function: _Function


def checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """As it came, because a template prints its keys in their order."""
    # transformers describes a function's result too, which only the template reads.
    stated = tool.get("function")
    known = {key: stated[key] for key in stated.keys() - {"return"}} if isinstance(stated, dict) else stated
    _Tool.model_validate(tool | {"function": known})
    return tool


class _ChosenFunction(Strict):
    name: str


class NamedChoice(Strict):
    type: Literal["function"]
    function: _ChosenFunction


class _CalledFunction(Strict):
    name: str
    arguments: dict[str, Any]
    parsed_arguments: Any = None
    """OpenAI's client sends back its own reading of the arguments, as it does of a message's content."""

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        is_text = isinstance(arguments, str)
        return pydantic_core.from_json(arguments or "{}", allow_inf_nan=False) if is_text else arguments


class _ToolCall(Strict):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0)
    """Clients send this back with a reply of OpenAI's."""
    parsed: Any = None
    provider_specific_fields: Any = None
    """LiteLLM's copy of what else the reply held."""
    type: Literal["text"] = "text"
    """Some releases of lm-evaluation-harness add it."""

    @field_validator("content", mode="before")
    @classmethod
    def _joined_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(map(_is_text_part, content)):
            raise ValueError("only parts of the type text are supported")
        return "\n".join(part["text"] for part in content)

    @property
    def thought(self) -> str | None:
        return self.reasoning_content or self.reasoning

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant has tool_calls")
        if self.thought and self.role != "assistant":
            raise ValueError("only the assistant has reasoning")
        if self.content is None and not (self.tool_calls or self.thought):
            raise ValueError("content is missing")
        return self


def template_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """From OpenAI's form to that of a chat template."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        calls = [Call(call.function.name, call.function.arguments, call.id) for call in message.tool_calls]
        turn = assistant_turn(message.content or "", calls)
        turn["role"] = "system" if message.role == "developer" else message.role
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "reasoning_content": message.thought,
        }
        turn |= {key: value for key, value in optional.items() if value}
        turns.append(turn)
    return turns
