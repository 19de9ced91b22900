"""What a chat template can show of a conversation, and the turns that make it show the rest as text."""

import contextlib
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fp4rl.chat.messages import (
    REASONING_KEYS,
    Call,
    Message,
    Schema,
    assistant_turn,
    paired,
    reasoning_block,
    runs,
    without,
)
from fp4rl.chat.tokenizer import Tokenizer
from fp4rl.chat.tool_calls import parse_reply
from fp4rl.errors import UsageError

MARK = f"m{secrets.token_hex(12)}"
"""Shows where a template puts a text. It is random so that no message can hold it, and never reaches a model."""
QUESTION: Message = {"role": "user", "content": "?"}

_END_MARK = f"e{secrets.token_hex(12)}"
_EXAMPLE = Call("example_tool", {"text": "example value"})
_EXAMPLE_SCHEMA = {
    "type": "function",
    "function": {
        "name": _EXAMPLE.name,
        "description": "",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": ""}}},
    },
}
_RESULT_ROLES = ("tool", "tool_response", "ipython")
_OPENED_REASONING = re.compile(r"<think>\s*(</think>\s*)?\Z")


class WrittenTurn(NamedTuple):
    opening: str
    """The end of the prompt: what follows the text of the turn before."""
    text: str | None
    """What the model is to write after that. None if a finished turn starts in another way."""
    closing: str
    """The stop token that follows the text, if the template writes one."""


class Dialect:
    def __init__(
        self, tokenizer: Tokenizer, options: Mapping[str, Any], is_templated: bool, has_tools: bool
    ) -> None:
        """A tokenizer may have another template for conversations with tools."""
        self.tokenizer = tokenizer
        self.options = options
        self.is_templated = is_templated
        self._has_tools = has_tools

    def _probed(self, turns: Sequence[Message], tools: Sequence[Schema], is_finished: bool = False) -> str:
        if self.is_templated:
            with contextlib.suppress(UsageError):
                return self.tokenizer.render([turns], self.options, tools, is_finished)[0]
        return ""

    @functools.cached_property
    def lists_tools(self) -> bool:
        return _EXAMPLE.name in self._probed([QUESTION], [_EXAMPLE_SCHEMA])

    @property
    def _tools(self) -> list[Schema]:
        return [_EXAMPLE_SCHEMA] if self._has_tools and self.lists_tools else []

    @functools.cached_property
    def has_system_turn(self) -> bool:
        conversation = [{"role": "system", "content": MARK}, QUESTION]
        return not self.is_templated or MARK in self._probed(conversation, self._tools)

    def _shows(self, count: int) -> bool:
        turns = paired([QUESTION, assistant_turn("", [_EXAMPLE] * count)])
        text = self._probed(turns, self._tools, is_finished=True)
        return self.lists_tools and text.count(_EXAMPLE.arguments["text"]) >= count

    @functools.cached_property
    def _shows_one_call(self) -> bool:
        return self._shows(1)

    @functools.cached_property
    def _shows_several_calls(self) -> bool:
        return self._shows(2)

    def shows_calls(self, count: int) -> bool:
        return self._shows_one_call if count == 1 else self._shows_several_calls

    @functools.cached_property
    def _result_role(self) -> str | None:
        if not self.lists_tools:
            return None
        turn = assistant_turn("", [_EXAMPLE]) if self._shows_one_call else assistant_turn("?")
        *before, result = paired([QUESTION, turn, {"role": "tool", "name": _EXAMPLE.name, "content": MARK}])
        for role in _RESULT_ROLES:
            if MARK in self._probed([*before, result | {"role": role}], self._tools):
                return role
        return None

    @functools.cached_property
    def _reasoning_key(self) -> str | None:
        for key in REASONING_KEYS:
            if MARK in self._probed([QUESTION, assistant_turn("?") | {key: MARK}], self._tools, True):
                return key
        return None

    @functools.cached_property
    def stop(self) -> re.Pattern[str]:
        """Finds a token that ends a turn."""
        texts = self.tokenizer.decode([[token] for token in self.tokenizer.stop_ids], special_tokens=True)
        return re.compile("|".join(map(re.escape, filter(None, texts))) or "(?!)")

    def written(self, before: Sequence[Message], turn: Message, tools: Sequence[Schema]) -> WrittenTurn:
        """How the template writes the assistant's latest turn. All turns are in the template's own form."""
        if not self.is_templated:
            return WrittenTurn("", None, "")
        # What precedes the mark may change with a further turn, as where the system turn is put.
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _END_MARK}]
        (prompt,) = self.tokenizer.render([marked], self.options, tools)
        (whole,) = self.tokenizer.render([[*marked, turn]], self.options, tools, is_finished=True)
        opening = prompt.rpartition(_END_MARK)[2]
        finished = whole.rpartition(_END_MARK)[2]
        if finished.startswith(opening):
            text = finished.removeprefix(opening)
        elif finished.startswith(header := _OPENED_REASONING.sub("", opening)):
            # The prompt opens a block of reasoning that a finished turn lacks.
            text = finished.removeprefix(header)
        else:
            return WrittenTurn(opening, None, "")
        stop = self.stop.search(text)
        if not stop:
            return WrittenTurn(opening, text.rstrip(), "")
        return WrittenTurn(opening, text[: stop.start()], stop[0])

    def _written_call(self, call: dict[str, Any]) -> WrittenTurn:
        question, turn = paired([QUESTION, assistant_turn("") | {"tool_calls": [call]}])
        return self.written([question], turn, self._tools)

    @functools.cached_property
    def _example(self) -> WrittenTurn:
        return self._written_call(_EXAMPLE.entry())

    @property
    def closes_calls(self) -> bool:
        """Whether a stop token follows a turn of calls."""
        return self._shows_one_call and bool(self._example.closing)

    def require_readable_calls(self) -> None:
        if not self._shows_one_call or self._example.text is None:
            return
        calls = parse_reply(self._example.text, tools=[_EXAMPLE_SCHEMA]).calls
        if [call._replace(id=None) for call in calls] != [_EXAMPLE]:
            raise UsageError(
                "the model's chat template writes tool calls in a form that cannot be read. docs/chats.md lists "
                f"those that can. Use another model or template. This one writes: {self._example.text.strip()!r}"
            )

    def _calls_as_text(self, calls: Sequence[dict[str, Any]]) -> str:
        if self._shows_one_call and self._example.text:
            texts = [str(self._written_call(call).text).strip() for call in calls]
            # Llama 3's template takes one call at a time, and its models join theirs so.
            return ("; " if texts[0].startswith("{") else "\n").join(texts)
        functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
        # Granite's template asks for this form, and leaves it to the turn's text.
        if self.lists_tools and "<|tool_call|>" in str(self.tokenizer.inner.chat_template):
            return f"<|tool_call|>{json.dumps(functions, ensure_ascii=False)}"
        return "\n".join(f"<tool_call>{json.dumps(f, ensure_ascii=False)}</tool_call>" for f in functions)

    def _assistant_turn(self, message: Message) -> Message:
        turn = without(message, "tool_calls", "reasoning_content")
        calls = message.get("tool_calls")
        if calls and self.shows_calls(len(calls)):
            turn["tool_calls"] = calls
        elif calls:
            written = self._calls_as_text(calls)
            # A bare call is read only if it stands alone.
            stands_alone = written.startswith("{") or not turn["content"]
            turn["content"] = written if stands_alone else f"{turn['content']}\n{written}"
        reasoning = message.get("reasoning_content")
        if reasoning and self._reasoning_key:
            turn[self._reasoning_key] = reasoning
        elif reasoning:
            turn["content"] = reasoning_block(reasoning) + turn["content"]
        return turn

    def turns(self, messages: Sequence[Message]) -> list[Message]:
        """In the template's own form, with the calls, results and reasoning that it would lose written as text."""
        turns: list[Message] = []
        for role, run in runs(paired(messages)):
            if role == "assistant":
                turns += map(self._assistant_turn, run)
            elif role != "tool":
                turns += run
            elif self._result_role:
                turns += [result | {"role": self._result_role} for result in run]
            else:
                results = (f"<tool_response>{result['content']}</tool_response>" for result in run)
                turns.append({"role": "user", "content": "\n".join(results)})
        return turns
