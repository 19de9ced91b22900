"""Checking the prompts and responses that a program gives a Policy."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import ChatFormat
from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig
from fp4rl.response import Response
from fp4rl.tasks.data.conversations import read_conversation

PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""A user's message, a chat, or token ids."""


def _as_list(name: str, values: Any, of: str) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f"{name} is {values!r:.60}, but must be a list of {of}.")
    if not (listed := list(values)):
        raise UsageError(f"{name} is empty, but must be a list of {of}.")
    return listed


def _is_message(entry: Any) -> bool:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("role"), str):
        return False
    return isinstance(entry.get("content"), str) or bool(entry.get("tool_calls"))


def _is_id(entry: Any) -> bool:
    # A check against an abstract class is slow, and this runs for every token of a prompt.
    return type(entry) is int or (isinstance(entry, numbers.Integral) and not isinstance(entry, bool))


def encode_prompts(
    prompts: Iterable[PromptLike],
    tokenizer: Tokenizer | None,
    chat_template: bool,
    template_options: Mapping[str, Any] | None,
) -> list[tuple[int, ...]]:
    encoded = []
    chat = None
    for index, prompt in enumerate(_as_list("prompts", prompts, "prompts, even for one")):
        if isinstance(prompt, str):
            entries = [{"role": "user", "content": prompt}]
        else:
            entries = _as_list(
                f"prompt {index}", prompt, "messages or ids. Put a single prompt into a list too"
            )
        if all(map(_is_id, entries)):
            encoded.append(tuple(map(int, entries)))  # type: ignore[arg-type]
        elif not all(map(_is_message, entries)):
            raise UsageError(
                f"prompt {index} is {prompt!r:.80}, but must be a text, a list of messages that each have a role "
                "and a text as content, or a list of ids."
            )
        elif tokenizer is None:
            raise UsageError(f"prompt {index} is text, but this policy has no tokenizer. Give ids.")
        else:
            chat = chat or ChatFormat(tokenizer, (), chat_template, template_options)
            has_calls = any(entry.get("tool_calls") for entry in entries)
            encoded += chat.prompts([read_conversation(entries) if has_calls else entries])
    return encoded


def checked_responses(responses: Iterable[Response], model: ModelConfig) -> list[Response]:
    listed = _as_list("responses", responses, "Response objects")
    for index, response in enumerate(listed):
        if not isinstance(response, Response):
            raise UsageError(
                f"response {index} is a {type(response).__name__}, but must be an fp4rl.Response."
            )
        if fault := _fault(response, model):
            raise UsageError(f"response {index} {fault}.")
    return listed


def _fault(response: Response, model: ModelConfig) -> str | None:
    prompt = response.prompt_ids
    if not prompt:
        return "has no prompt_ids, but its first token needs at least one before it"
    if not all(map(_is_id, prompt)):
        return f"has the prompt_ids {prompt!r:.60}, but must have whole numbers"
    if not response.sampled_count:
        return "has no token to score: its token_ids are empty, or its loss_mask is all zeros"
    for token in (min(prompt), max(prompt), response.token_ids.min(), response.token_ids.max()):
        if not 0 <= token < model.vocabulary:
            return f"holds the id {token}, but the model's ids are from 0 to {model.vocabulary - 1}"
    if (length := len(prompt) + len(response)) > model.max_positions:
        return f"has {length} tokens with its prompt, but the model has {model.max_positions} positions"
    return None


def common_temperature(responses: Sequence[Response]) -> float:
    temperatures = sorted({response.temperature for response in responses})
    if len(temperatures) > 1:
        raise UsageError(
            f"the responses have the temperatures {temperatures}, but one call takes one. Make a call for each."
        )
    return temperatures[0]
