"""Sampled tokens in OpenAI's forms. A whole answer is its stream's pieces joined, so the two cannot differ."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fp4rl.chat.messages import Call
from fp4rl.chat.tool_calls import parse_reply
from fp4rl.response import Response
from fp4rl.serving.protocol import Body, ChatBody
from fp4rl.serving.requests import GenerationRequest
from fp4rl.serving.text import Detokenizer, TextStream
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

    def __init__(self, request: GenerationRequest, detokenizer: Detokenizer, model: str) -> None:
        self._body = request.body
        self._request = request
        self._detokenizer = detokenizer
        self._alternatives = request.body.alternatives()[1]
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._streams = [TextStream(detokenizer, request.text_rules) for _ in request.choices]
        self._read = sum(len(choice.prompt_ids) for choice in request.choices[:: request.body.n])
        self._written = 0
        self.unfinished = len(request.choices)

    def read(self, tokens: Tokens) -> Piece | None:
        """None for tokens that were sampled after a stop text, before the sampler heard of it."""
        stream = self._streams[tokens.choice]
        if stream.finish_reason:
            return None
        before = len(stream.offsets)
        ids = tokens.response.token_ids[tokens.start :].tolist()
        text = stream.add(ids, tokens.is_last)
        offsets = stream.offsets[before:]
        piece = Piece(
            tokens.choice,
            is_first=before == 0,
            text=text,
            token_ids=ids[: len(offsets)],
            finish_reason=stream.finish_reason,
        )
        self._written += len(offsets)
        if piece.finish_reason:
            self.unfinished -= 1
        if self._alternatives is not None:
            kept = slice(tokens.start, tokens.start + len(offsets))
            logprobs = tokens.response.sampler_logprobs[kept].tolist()
            sampled = list(zip(piece.token_ids, logprobs, strict=True))
            rankings = self._rankings(tokens.response, kept, sampled)
            piece.logprobs = self._logprobs(sampled, rankings, offsets)
        return piece

    def _rankings(self, response: Response, kept: slice, sampled: Ranking) -> list[Ranking]:
        """The likeliest tokens at each kept position."""
        if not self._alternatives or response.top_ids is None or response.top_logprobs is None:
            return [[] for _ in sampled]
        top_ids = response.top_ids[kept, : self._alternatives].tolist()
        top_logprobs = response.top_logprobs[kept, : self._alternatives].tolist()
        rankings = []
        for (own_token, own_logprob), ids, logprobs in zip(sampled, top_ids, top_logprobs, strict=True):
            # The list rounds differently, and the sampled token's own log-prob is the exact one.
            ranked = zip(ids, logprobs, strict=True)
            rankings.append(
                [(token, own_logprob if token == own_token else logprob) for token, logprob in ranked]
            )
        return rankings

    def chunks(self, piece: Piece) -> list[Json]:
        return [self._chunk(self._choice(piece))]

    def last_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._chunk() | {"usage": self._usage()}]

    def whole(self, pieces: list[Piece]) -> Json:
        choices = {"object": self.whole_kind, "choices": list(map(self._choice, pieces))}
        return self._head | choices | {"usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        chunk = self._head | {"object": self.chunk_kind, "choices": choices}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _usage(self) -> Json:
        total = self._read + self._written
        return {"prompt_tokens": self._read, "completion_tokens": self._written, "total_tokens": total}

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.choice,
            "logprobs": piece.logprobs or None,
            "finish_reason": piece.finish_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _prompt_ids(self, choice: int) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._request.choices[choice].prompt_ids}

    def _name(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._detokenizer.spelling(token)[0]

    def _logprobs(
        self, sampled: Ranking, rankings: list[Ranking], offsets: list[int]
    ) -> dict[str, list[Any]]:
        raise NotImplementedError


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def read(self, tokens: Tokens) -> Piece | None:
        piece = super().read(tokens)
        if piece is None or not self._request.echoes:
            return piece
        echo = self._request.echoes[piece.choice // self._body.n]
        if piece.is_first:
            piece.text = echo.text + piece.text
        if tokens.prompt is not None:
            piece.logprobs["text_offset"] = [len(echo.text) + at for at in piece.logprobs["text_offset"]]
            earlier = self._prompt_logprobs(tokens.prompt, echo.offsets)
            piece.logprobs = {name: earlier[name] + column for name, column in piece.logprobs.items()}
        return piece

    def _prompt_logprobs(self, prompt: Response, offsets: list[int]) -> dict[str, list[Any]]:
        scored = list(zip(prompt.token_ids.tolist(), prompt.sampler_logprobs.tolist(), strict=True))
        columns = self._logprobs(scored, self._rankings(prompt, slice(None), scored), offsets[1:])
        # Nothing predicts the first token.
        name = self._name(prompt.prompt_ids[0])
        first = {"tokens": name, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        return {field: [first[field], *column] for field, column in columns.items()}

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
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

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
            "bytes": list(self._detokenizer.spelling(token)[1]),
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

    def __init__(self, request: GenerationRequest, detokenizer: Detokenizer, model: str) -> None:
        super().__init__(request, detokenizer, model)
        self._texts = [request.opening] * len(request.choices)
        prompt_end = request.choices[0].prompt_ids[-_OPENING_TOKENS:]
        self._is_reasoning = is_reasoning(detokenizer.decode(prompt_end, skip_special_tokens=False))

    def read(self, tokens: Tokens) -> Piece | None:
        piece = super().read(tokens)
        if piece is None:
            return None
        self._texts[piece.choice] += piece.text
        piece.text = ""
        if piece.finish_reason:
            piece.text, calls = self._text_and_calls(self._texts[piece.choice])
            # From the response's random stream, so that a seed decides the ids too.
            stream = self._request.choices[piece.choice].stream
            piece.tool_calls = [
                _tool_call(call, f"call_{stream:016x}{index}") for index, call in enumerate(calls)
            ]
            if calls and piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        return piece

    def _text_and_calls(self, written: str) -> tuple[str, list[Call]]:
        body = self._body
        assert isinstance(body, ChatBody)
        text, calls, _ = parse_reply(written, self._is_reasoning, body.tools)
        if body.forces_call:
            calls = [call for call in calls if body.forced_name in (None, call.name)]
            # Beside a forced call there is at most the end of a reasoning that never began.
            text = "" if calls else written
        return text, calls if body.parallel_tool_calls else calls[:1]


def _tool_call(call: Call, call_id: str) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def answer_class(body: Body) -> type[Answer]:
    if not isinstance(body, ChatBody):
        return CompletionAnswer
    return ToolAnswer if body.reads_calls else ChatAnswer
