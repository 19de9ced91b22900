"""The one way from a conversation to a model's tokens, for training, evaluating and serving alike.

The conversation's own template is asked, with its system turn, tools and options.
"""

import contextlib
import copy
import functools
import itertools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fp4rl.chat.dialect import MARK, QUESTION, Dialect, WrittenTurn
from fp4rl.chat.messages import Call, Message, Schema, assistant_turn, reasoning_block, runs, without
from fp4rl.chat.tokenizer import Tokenizer
from fp4rl.chat.tool_calls import Reply, parse_reply
from fp4rl.errors import UsageError

DROPS_REASONING = (
    "The chat template drops the reasoning of earlier turns, and so will serve and generate. Dialogues here keep it, "
    "so their later turns have other contexts than in use. See docs/chats.md."
)

_OFFER = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and end your turn.'
)
_EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_SPECIAL = f"s{secrets.token_hex(12)}"


class TaughtReply(NamedTuple):
    ids: list[int]
    """Up to the token that closes the turn."""
    lacks_reasoning: bool
    """The turn had some, but the prompt has closed the block for it."""
    lacks_content: bool
    """The turn had text beside its calls, which the template leaves out."""


def _reasoning_apart(message: Message, is_opened: bool) -> tuple[str, Message]:
    """The block of reasoning with its tags, and the turn without it."""
    plain = without(message, "reasoning_content")
    if message.get("reasoning_content"):
        return reasoning_block(message["reasoning_content"]), plain
    content = message["content"]
    _, closed, answer = content.partition("</think>")
    if closed and (is_opened or content.lstrip().startswith("<think>")):
        answer = answer.lstrip()
        return content.removesuffix(answer), plain | {"content": answer}
    return "", plain


class ChatFormat:
    """A template's own way is used where it has one. Elsewhere the system turn lists the tools."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Schema] = (),
        chat_template: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.is_templated = chat_template and tokenizer.has_chat_template
        self._dialects: dict[tuple[str, bool], Dialect] = {}
        self._configure(tools, options or {})

    def _configure(self, tools: Sequence[Schema], options: Mapping[str, Any]) -> None:
        self.tools = list(tools)
        self.options = options
        key = (repr(options), bool(tools))
        if key not in self._dialects:
            dialect = Dialect(self.tokenizer, options, self.is_templated, bool(tools))
            if tools:
                dialect.require_readable_calls()
            self._dialects[key] = dialect
        self._dialect = self._dialects[key]

    def with_own(self, tools: Sequence[Schema], options: Mapping[str, Any]) -> "ChatFormat":
        """For a conversation that brings further tools and options. Options that are never read are left out."""
        if not tools and not options:
            return self
        names = {tool["function"]["name"] for tool in self.tools}
        further = [tool for tool in tools if tool["function"]["name"] not in names]
        read = {name: value for name, value in options.items() if self.reads_option(name)}
        chat = copy.copy(self)
        chat._configure([*self.tools, *further], {**self.options, **read})
        return chat

    def reads_option(self, name: str) -> bool:
        return self.is_templated and self.tokenizer.reads_option(name)

    @property
    def _template_tools(self) -> Sequence[Schema]:
        return self.tools if self.tools and self._dialect.lists_tools else ()

    def conversation(self, messages: Sequence[Message]) -> list[Message]:
        """The turns that the template is given."""
        turns = self._dialect.turns(messages)
        if not self.tools or self._dialect.lists_tools:
            return turns
        schemas = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools]
        offer = _OFFER.format(tools="\n".join(schemas))
        first, *later = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *later]
        if self._dialect.has_system_turn:
            return [{"role": "system", "content": offer}, *turns]
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *later]

    def _text(self, messages: Sequence[Message]) -> str:
        turns = self.conversation(messages)
        if not self.is_templated:
            return "\n\n".join(turn["content"] for turn in turns)
        return self.tokenizer.render([turns], self.options, self._template_tools)[0]

    def _masked(self, message: Message) -> Message:
        """A special token's name in it is to stay text, so that no tool can end a turn or open another."""
        names = self.tokenizer.special_names
        content = names.sub(lambda name: f"{_SPECIAL}{name[0].encode().hex()}{_SPECIAL}", message["content"])
        return message | {"content": content}

    def _encoded(self, text: str) -> list[int]:
        """With the masked names as text."""
        ids: list[int] = []
        for index, part in enumerate(text.split(_SPECIAL)):
            if index % 2:
                ids += self.tokenizer.encode([bytes.fromhex(part).decode()], special_tokens=False)[0]
            else:
                ids += self.tokenizer.encode([part])[0]
        return ids

    def prompts(self, conversations: Sequence[Sequence[Message]]) -> list[tuple[int, ...]]:
        """A last turn of the assistant's is left open, for the response to continue."""
        whole = list(map(self.conversation, conversations))
        prompts = self.tokenizer.encode_prompts(whole, self.is_templated, self.options, self._template_tools)
        for index, messages in enumerate(conversations):
            masked = [self._masked(turn) if turn["role"] == "tool" else turn for turn in messages]
            if self.is_templated and masked != list(messages):
                prompts[index] = tuple(self._encoded(self._text(masked)))
        return prompts

    def read(self, text: str, is_reasoning: bool = False) -> Reply:
        """What the model wrote, with its calls. `is_reasoning` says that the prompt has opened the reasoning."""
        return parse_reply(text, is_reasoning, self.tools)

    def _outline(self, messages: Sequence[Message]) -> list[Message]:
        """With a mark for each turn of the assistant's, since a template may drop or refuse what a model wrote."""
        outline: list[Message] = []
        for role, run in runs(messages):
            if role == "assistant":
                outline.append(assistant_turn(MARK))
                continue
            follows_reply = bool(outline) and outline[-1]["role"] == "assistant"
            if role == "tool" and follows_reply and self._dialect.closes_calls:
                calls = [Call(r.get("name") or "tool", {"text": MARK}, r.get("tool_call_id")) for r in run]
                outline[-1] = assistant_turn("", calls)
            outline += run
        return outline

    def _after_a_reply(self, before: Sequence[Message], messages: Sequence[Message]) -> str:
        if not self.is_templated:
            closing = self.tokenizer.decode([self.tokenizer.stop_ids[:1]], special_tokens=True)[0]
            return "\n\n".join([closing, *(turn["content"] for turn in self._dialect.turns(messages))])
        outline = self._outline([*before, assistant_turn(""), *messages])
        _, found, after = self._text(outline).rpartition(MARK)
        if not found:
            raise UsageError(
                "the model's chat template drops the assistant's turns, so it cannot hold a dialogue."
            )
        has_calls = "tool_calls" in outline[-len(messages) - 1]
        stop = self._dialect.stop.search(after)
        return after[stop.start() :] if has_calls and stop else after

    def between(
        self, messages: Sequence[Message], is_closed: bool, before: Sequence[Message] = (QUESTION,)
    ) -> list[int]:
        """The ids from the end of one of the model's turns to the start of its next, which show it `messages`.

        `before` is the conversation so far, with or without that turn. Unless the model `is_closed` its turn
        itself, the ids begin with the token that does. Results stay in the order given.
        """
        # A result shows the id that the model wrote, even one that the template would refuse.
        written_ids = {}
        shown = []
        for message in map(self._masked, messages):
            if message.get("tool_call_id"):
                stand_in = secrets.token_hex(5)[:9]
                written_ids[stand_in] = message["tool_call_id"]
                message["tool_call_id"] = stand_in
            shown.append(message)
        text = self._after_a_reply(before, shown)
        for stand_in, written in written_ids.items():
            text = text.replace(stand_in, written)
        ids = self._encoded(text)
        if is_closed:
            # Some templates put a space before the closing token.
            for place, token in enumerate(ids[:2]):
                if token in self.tokenizer.stop_ids:
                    return ids[place + 1 :]
        return ids

    def _written(self, before: Sequence[Message], message: Message) -> WrittenTurn:
        (turn,) = self._dialect.turns([message])
        written = self._dialect.written(self.conversation(self._outline(before)), turn, self._template_tools)
        if written.text is None and "tool_calls" in turn:
            raise UsageError("the model's chat template does not show where a turn with calls starts")
        if written.closing or "tool_calls" in turn:
            return written
        return written._replace(text=turn["content"])

    def _taught(self, before: Sequence[Message], message: Message) -> tuple[WrittenTurn, bool]:
        """The turn as a model would write it after the prompt, and whether its reasoning had no place."""
        written = self._written(before, message)
        opening = written.opening.rstrip()
        is_opened = opening.endswith("<think>")
        block, plain = _reasoning_apart(message, is_opened)
        reasoning = block.strip().removeprefix("<think>").removesuffix("</think>").strip()
        if opening.endswith("</think>"):
            return self._written(before, plain), bool(reasoning)
        thought, closed, _ = str(written.text).partition("</think>")
        opens_again = is_opened and thought.lstrip().startswith("<think>")
        if not (block or is_opened) or (closed and reasoning in thought and not opens_again):
            return written, False
        if is_opened:
            block = (block or reasoning_block("")).lstrip().removeprefix("<think>").lstrip()
        written = self._written(before, plain)
        return written._replace(text=block + _EMPTY_REASONING.sub("", str(written.text))), False

    @functools.cached_property
    def _closing(self) -> list[int]:
        with_it = self.between([QUESTION], is_closed=False)
        without_it = self.between([QUESTION], is_closed=True)
        return with_it[: len(with_it) - len(without_it)] or [self.tokenizer.stop_ids[0]]

    def reply(self, before: Sequence[Message], message: Message) -> TaughtReply:
        """The ids that a model samples if it answers `before` with `message`."""
        written, lacks_reasoning = self._taught(before, message)
        text = f"{written.text}{written.closing}"
        opening, whole, alone = self.tokenizer.encode([written.opening, written.opening + text, text])
        if not written.closing:
            ids = [*alone, *self._closing]
        elif whole[: len(opening)] == opening:
            # Encoded alone, a text may gain a space.
            ids = list(whole[len(opening) :])
        else:
            ids = list(alone)
        answer = message["content"].rpartition("</think>")[2].strip()
        return TaughtReply(ids, lacks_reasoning, "tool_calls" in message and answer not in text)

    def holds_stop(self, message: Message) -> bool:
        return bool(self._dialect.stop.search(str(message)))

    def call_opening(self, name: str | None, before: Sequence[Message] = (QUESTION,)) -> str:
        """The text that a reply starts with if it calls that tool, or any tool. It closes reasoning that is open."""
        # Two calls that agree in nothing but what is given.
        calls = [Call(name or "a", {}), Call(name or "b", {"text": "a"})]
        one, other = (str(self._taught(before, assistant_turn("", [call]))[0].text) for call in calls)
        agreeing = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        shared = "".join(letter for letter, _ in agreeing)
        # These usually begin a longer token, which is left to the model.
        return re.sub(r"( ?\{|<)\Z", "", shared)

    def drops_reasoning(self, role: str) -> bool:
        """Whether a whole conversation's prompt lacks a turn's reasoning, once a turn of that role follows."""
        calls = [Call("tool", {})] if role == "tool" else []
        plain = assistant_turn("?", calls)
        turn = plain | {"reasoning_content": MARK}
        answer = {"role": role, "content": "?"}
        # A template that refuses or leaves out all text beside calls is not one for models that reason.
        with contextlib.suppress(UsageError):
            shows_text = MARK in self._text([QUESTION, plain | {"content": MARK}, answer])
            return shows_text and MARK not in self._text([QUESTION, turn, answer])
        return False
