"""How tools, calls, results and later turns are written for a model, also where its template knows of no tools."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fp4rl.chat.tool_calls import Call, Message, Reply, parse_reply
from fp4rl.errors import UsageError

if TYPE_CHECKING:
    from fp4rl.chat.tokenizer import Tokenizer

Schema = Mapping[str, Any]

_OFFER = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call> and end your turn.'
)
_REPLY = "7reply7"
_SPECIAL = "7special7"
_QUESTION: Message = {"role": "user", "content": "7question7"}
_PROBE = Call("probe7", {"text": "7argument7"})
_PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "listed7",
        "description": "",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": ""}}},
    },
}
# Mistral's template wants an id of nine letters and digits on each call and result.
_ID = "call00000"


def _with_ids(message: Message) -> Message:
    if message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": _ID} for call in message["tool_calls"]]}
    return message | {"tool_call_id": _ID} if message["role"] == "tool" else message


class ChatFormat:
    """A template's own way is used where it has one. Elsewhere the system turn lists the tools."""

    def __init__(
        self,
        tokenizer: "Tokenizer",
        tools: Sequence[Schema] = (),
        chat_template: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.tools = list(tools)
        self.options = options or {}
        self.is_templated = chat_template and tokenizer.has_chat_template
        if tools and self._written_call and parse_reply(self._written_call).calls != [_PROBE]:
            raise UsageError(
                f"the model's chat template writes a tool call as {self._written_call!r:.120}, but only calls in JSON "
                "can be read. Use another model or template."
            )

    def _probed(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> str:
        with contextlib.suppress(UsageError):
            return self.tokenizer.render([list(map(_with_ids, messages))], self.options, tools)[0]
        return ""

    @functools.cached_property
    def knows_tools(self) -> bool:
        return self.is_templated and "listed7" in self._probed([_QUESTION], [_PROBE_SCHEMA])

    @functools.cached_property
    def _has_system_turn(self) -> bool:
        conversation = [{"role": "system", "content": _REPLY}, _QUESTION]
        return not self.is_templated or _REPLY in self._probed(conversation)

    @functools.cached_property
    def _written_call(self) -> str:
        """The turn that the template makes of a call, if it shows calls."""
        if not self.knows_tools:
            return ""
        result = {"role": "tool", "name": _PROBE.name, "content": ""}
        text = self._probed([_QUESTION, Reply("", [_PROBE], []).message(), result])
        place = text.find(_PROBE.arguments["text"])
        if place < 0:
            return ""
        stops = self.tokenizer.decode([[token] for token in self.tokenizer.stop_ids], special_tokens=True)
        stop_places = [text.find(stop, place) for stop in stops]
        end = min((at for at in stop_places if at > 0), default=len(text))
        turn = text[:end].partition(_QUESTION["content"])[2]
        # A bare call must stand alone, without the turn's header.
        return turn if parse_reply(turn).calls or '{"name"' not in turn else turn[turn.index('{"name"') :]

    def _as_text(self, message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        if self.knows_tools and "<|tool_call|>" in str(self.tokenizer.inner.chat_template):
            written = [f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"]
        else:
            written = [f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls]
        return {"role": "assistant", "content": "\n".join(filter(None, [message.get("content"), *written]))}

    def turns(self, messages: Sequence[Message]) -> list[Message]:
        """With the calls and results that the template would lose written out as text."""
        turns: list[Message] = []
        for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if are_results and not self.knows_tools:
                results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
                turns.append({"role": "user", "content": "\n".join(results)})
                continue
            for turn in run:
                loses_calls = turn.get("tool_calls") and not self._written_call
                turns.append(self._as_text(turn) if loses_calls else _with_ids(turn))
        return turns

    def conversation(self, messages: Sequence[Message]) -> list[Message]:
        """turns(), from the start. They go to the template together with `template_tools`."""
        turns = self.turns(messages)
        if not self.tools or self.knows_tools:
            return turns
        schemas = [json.dumps(tool["function"], ensure_ascii=False) for tool in self.tools]
        offer = _OFFER.format(tools="\n".join(schemas))
        first, *later = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{offer}"}, *later]
        if self._has_system_turn:
            return [{"role": "system", "content": offer}, *turns]
        return [first | {"content": f"{offer}\n\n{first['content']}"}, *later]

    @property
    def template_tools(self) -> Sequence[Schema]:
        return self.tools if self.tools and self.knows_tools else ()

    def prompts(self, conversations: Sequence[Sequence[Message]]) -> list[tuple[int, ...]]:
        whole = list(map(self.conversation, conversations))
        return self.tokenizer.encode_prompts(whole, self.is_templated, self.options, self.template_tools)

    def _after_a_reply(self, turns: Sequence[Message]) -> str:
        if not self.is_templated:
            closing = self.tokenizer.decode([self.tokenizer.stop_ids[:1]], special_tokens=True)[0]
            return "\n\n".join([closing, *(turn["content"] for turn in turns)])
        conversation = [_QUESTION, {"role": "assistant", "content": _REPLY}, *turns]
        _, found, after = self.tokenizer.render([conversation], self.options)[0].partition(_REPLY)
        if not found:
            raise UsageError(
                "the model's chat template drops the assistant's turns, so it cannot hold a dialogue."
            )
        return after

    @functools.cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        texts = [str(token) for token in self.tokenizer.inner.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted([*texts, _SPECIAL], key=len, reverse=True))))

    def between(self, messages: Sequence[Message], is_closed: bool) -> list[int]:
        """The ids from the end of one of the model's turns to the start of its next, which show it `messages`.

        Unless the model `is_closed` its turn itself, they begin with the token that does. A special token's name in a
        message stays text, so that no tool can end a turn or open another.
        """
        names = [name for message in messages for name in self._special_tokens.findall(message["content"])]
        marked = [m | {"content": self._special_tokens.sub(_SPECIAL, m["content"])} for m in messages]
        text = self._after_a_reply(self.turns(marked))
        first, *others = self.tokenizer.encode(text.split(_SPECIAL, len(names)))
        ids = list(first)
        for name, other in zip(names, others, strict=False):
            ids += [*self.tokenizer.encode([name], special_tokens=False)[0], *other]
        if is_closed:
            # Some templates put a space before the closing token.
            for place, token in enumerate(ids[:2]):
                if token in self.tokenizer.stop_ids:
                    return ids[place + 1 :]
        return ids
