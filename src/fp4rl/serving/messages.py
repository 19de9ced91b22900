"""A chat request's messages and tools, from OpenAI's form to that of a chat template."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import Field, field_validator, model_validator

from fp4rl.chat.tool_calls import Call, Reply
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
    type: Literal["text"] = "text"
    """lm-evaluation-harness adds it."""

    @field_validator("content", mode="before")
    @classmethod
    def _joined_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(map(_is_text_part, content)):
            raise ValueError("only parts of the type text are supported")
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant has tool_calls")
        if self.content is None and not self.tool_calls:
            raise ValueError("content is missing")
        return self


def template_turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """From OpenAI's form to that of a chat template."""
    turns: list[dict[str, Any]] = []
    called: dict[str | None, str] = {}
    for message in messages:
        calls = [Call(call.function.name, call.function.arguments) for call in message.tool_calls]
        called |= {call.id: call.function.name for call in message.tool_calls if call.id}
        turn = Reply(message.content or "", calls, []).message()
        turn["role"] = "system" if message.role == "developer" else message.role
        # Some templates name the tool that a result comes from.
        if name := message.name or called.get(message.tool_call_id):
            turn["name"] = name
        turns.append(turn)
    return turns
