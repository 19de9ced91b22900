"""Sampled tokens in OpenAI's forms. A whole answer is its stream's pieces joined, so the two cannot differ."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fp4rl.chat.tool_calls import parse_reply
from fp4rl.serving.bodies import Body, ChatBody
from fp4rl.serving.requests import Order
from fp4rl.serving.text import TextStream, Vocabulary
from fp4rl.serving.worker import Tokens
from fp4rl.tasks.grading.answers import is_reasoning

Json = dict[str, Any]
Ranking = list[tuple[int, float]]

_OPENING_TOKENS = 16


@dataclass
class Piece:
    """Some or all of one choice."""

    choice: int
    is_first: bool = True
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list[Any]] = field(default_factory=dict)
    finish_reason: str | None = None
    tool_calls: list[Json] = field(default_factory=list)

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        for name, column in later.logprobs.items():
            self.logprobs.setdefault(name, []).extend(column)
        self.finish_reason, self.tool_calls = later.finish_reason, later.tool_calls


class Answer:
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Body, order: Order, vocabulary: Vocabulary, model: str) -> None:
        self._body, self._order, self._vocabulary = body, order, vocabulary
        self._alternatives = body.alternatives()[1]
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._streams = [TextStream(vocabulary, order.text_rules) for _ in order.requests]
        self.unfinished = len(order.requests)

    def read(self, tokens: Tokens) -> Piece | None:
        """None for tokens that were sampled after a stop text, before the sampler heard of it."""
        stream, response, start = self._streams[tokens.choice], tokens.response, tokens.start
        if stream.finish_reason:
            return None
        before, ids = len(stream.offsets), response.token_ids[start:].tolist()
        text = stream.add(ids, tokens.is_last)
        offsets = stream.offsets[before:]
        piece = Piece(tokens.choice, not before, text, ids[: len(offsets)], {}, stream.finish_reason)
        self.unfinished -= piece.finish_reason is not None
        if self._alternatives is not None:
            kept = slice(start, start + len(offsets))
            sampled = list(zip(piece.token_ids, response.sampler_logprobs[kept].tolist(), strict=True))
            rankings: list[Ranking] = [[]] * len(sampled)
            if self._alternatives and response.top_ids is not None and response.top_logprobs is not None:
                tops = (
                    top[kept, : self._alternatives].tolist()
                    for top in (response.top_ids, response.top_logprobs)
                )
                # The list rounds differently, and the sampled token's own log-prob is the exact one.
                rankings = [
                    [own if other[0] == own[0] else other for other in zip(*top, strict=True)]
                    for own, *top in zip(sampled, *tops, strict=True)
                ]
            piece.logprobs = self._logprobs(sampled, rankings, offsets)
        return piece

    def chunks(self, piece: Piece) -> list[Json]:
        return [self._chunk(self._choice(piece))]

    def last_chunks(self) -> list[Json]:
        return [self._chunk() | {"usage": self._usage()}] * self._body.stream_options.include_usage

    def whole(self, pieces: list[Piece]) -> Json:
        choices = {"object": self.whole_kind, "choices": list(map(self._choice, pieces))}
        return self._head | choices | {"usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _usage(self) -> Json:
        read = sum(len(request.prompt_ids) for request in self._order.requests[:: self._body.n])
        written = sum(len(stream.offsets) for stream in self._streams)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _choice(self, piece: Piece) -> Json:
        choice = {
            "index": piece.choice,
            "logprobs": piece.logprobs or None,
            "finish_reason": piece.finish_reason,
        }
        return choice | ({"token_ids": piece.token_ids} if self._body.return_token_ids else {})

    def _prompt_ids(self, choice: int) -> Json:
        return (
            {"prompt_token_ids": self._order.requests[choice].prompt_ids}
            if self._body.return_token_ids
            else {}
        )

    def _name(self, token: int) -> str:
        return (
            f"token_id:{token}"
            if self._body.return_tokens_as_token_ids
            else self._vocabulary.spelling(token)[0]
        )

    def _logprobs(
        self, sampled: Ranking, rankings: list[Ranking], offsets: list[int]
    ) -> dict[str, list[Any]]:
        raise NotImplementedError


class CompletionAnswer(Answer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _choice(self, piece: Piece) -> Json:
        choice = super()._choice(piece) | {"text": piece.text}
        return choice | self._prompt_ids(piece.choice) if piece.is_first else choice

    def _logprobs(
        self, sampled: Ranking, rankings: list[Ranking], offsets: list[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(token) for token, _ in sampled],
            "token_logprobs": [logprob for _, logprob in sampled],
            "top_logprobs": [
                {self._name(token): logprob for token, logprob in (*ranking, own)}
                for own, ranking in zip(sampled, rankings, strict=True)
            ],
            "text_offset": offsets,
        }


class ChatAnswer(Answer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, piece: Piece) -> list[Json]:
        if not piece.is_first:
            return super().chunks(piece)
        # The role comes alone, because OpenAI's client counts a first chunk's log-probs twice.
        opening = super()._choice(Piece(piece.choice)) | {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(opening) | self._prompt_ids(0), *super().chunks(piece)]

    def whole(self, pieces: list[Piece]) -> Json:
        return super().whole(pieces) | self._prompt_ids(0)

    def _choice(self, piece: Piece) -> Json:
        said: Json = {"content": piece.text}
        if calls := piece.tool_calls:
            numbered = [{"index": index} | call for index, call in enumerate(calls)]
            said = {"content": piece.text or None, "tool_calls": numbered if self._body.stream else calls}
        message = {"delta": said} if self._body.stream else {"message": {"role": "assistant"} | said}
        return super()._choice(piece) | message

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": list(self._vocabulary.spelling(token)[1]),
        }

    def _logprobs(
        self, sampled: Ranking, rankings: list[Ranking], offsets: list[int]
    ) -> dict[str, list[Any]]:
        entries = [
            self._entry(*own) | {"top_logprobs": [self._entry(*other) for other in ranking]}
            for own, ranking in zip(sampled, rankings, strict=True)
        ]
        return {"content": entries}


class ToolAnswer(ChatAnswer):
    """Holds the text back to its end, since only then is it known which parts of it are calls."""

    def __init__(self, body: Body, order: Order, vocabulary: Vocabulary, model: str) -> None:
        super().__init__(body, order, vocabulary, model)
        self._texts = [""] * len(order.requests)
        opening = vocabulary.decode(
            order.requests[0].prompt_ids[-_OPENING_TOKENS:], skip_special_tokens=False
        )
        self._is_reasoning = is_reasoning(opening)

    def read(self, tokens: Tokens) -> Piece | None:
        if (piece := super().read(tokens)) is None:
            return None
        self._texts[piece.choice] += piece.text
        piece.text = ""
        if piece.finish_reason:
            piece.text, calls, _ = parse_reply(self._texts[piece.choice], self._is_reasoning)
            # From the response's random stream, so that a seed decides the ids too.
            stream = self._order.requests[piece.choice].stream
            piece.tool_calls = [
                {
                    "id": f"call_{stream:016x}{index}",
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    },
                }
                for index, call in enumerate(calls)
            ]
            if calls and piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        return piece


def form_for(body: Body) -> type[Answer]:
    if not isinstance(body, ChatBody):
        return CompletionAnswer
    return ToolAnswer if body.reads_calls else ChatAnswer
