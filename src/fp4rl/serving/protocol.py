"""What a request to OpenAI's API may say, and errors in the form that its clients read.

A field is implemented, or has no bearing on the reply, or is refused by name.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fp4rl.chat.tool_calls import Call, Reply
from fp4rl.errors import Fp4rlError, suggestion

_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "logit_bias": ({},),
    "bad_words": ([],),
    "echo": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "parallel_tool_calls": (True,),
    "functions": ([],),
    "function_call": ("none",),
}
"""Fields that are not implemented, and the values at which they ask for nothing."""
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "cache_salt")
# Logits divided by less could overflow, and on a GPU that would end every other response too.
_LEAST_TEMPERATURE = 1e-4

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
StopText = Annotated[str, Field(min_length=1, max_length=1024)]


class ApiError(Fp4rlError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def failure(cls, error: Exception) -> "ApiError":
        """The error's own message may hold another client's text, so it goes to the log alone."""
        return cls(500, f"the server failed with {type(error).__name__}. Its log has the details.")

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls(503, "the server is shutting down.")

    def body(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def require_field(holds: object, param: str, rule: str, code: str | None = None) -> None:
    """`rule` follows the field's name in the message."""
    if not holds:
        raise ApiError(400, f"{param} {rule}.", param, code)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _Function(_Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    @field_validator("strict")
    @classmethod
    def _unconstrained(cls, strict: bool) -> bool:
        if strict:
            raise ValueError("must be false, because decoding is not constrained")
        return strict


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """As it came, because a template prints its keys in their order."""
    # transformers describes a function's result too, which only the template reads.
    stated = tool.get("function")
    known = {key: stated[key] for key in stated.keys() - {"return"}} if isinstance(stated, dict) else stated
    _Tool.model_validate(tool | {"function": known})
    return tool


class _CalledFunction(_Strict):
    name: str
    arguments: dict[str, Any]

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        is_text = isinstance(arguments, str)
        return pydantic_core.from_json(arguments or "{}", allow_inf_nan=False) if is_text else arguments


class _ToolCall(_Strict):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    """Clients send this back with a reply of OpenAI's."""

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


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Strict):
    model: str | None = None
    n: Length = 1
    seed: int | None = None
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    stop: Annotated[list[StopText], Field(max_length=64)] | None = None
    stop_token_ids: list[Count] = Field([], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            given = pydantic_core.from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object.")
        for name in [name for name in given if name not in cls.model_fields]:
            cls._require_neutral(name, given.pop(name))
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            reason = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{param}: {reason.removeprefix('Value error, ')}.", param) from None
        body.check()
        return body

    @classmethod
    def _require_neutral(cls, name: str, value: Any) -> None:
        neutral = _NEUTRAL.get(name, ())
        if value is None or name in _LABELS or value in neutral:
            return
        message = f"{name[:100]} is not supported"
        if neutral:
            message += f", except as {' or '.join(map(json.dumps, neutral))}."
        else:
            message += f".{suggestion(name[:100], cls.model_fields)}"
        raise ApiError(400, message, name[:100], "unsupported_parameter")

    def check(self) -> None:
        is_tiny = 0 < self.temperature < _LEAST_TEMPERATURE
        require_field(not is_tiny, "temperature", f"must be 0, or at least {_LEAST_TEMPERATURE}")
        is_cut = self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)
        field, count = self.alternatives()
        rule = "cannot list other tokens beside top_p or top_k, which renormalize only the sampled one's log-prob"
        require_field(not (count and is_cut), field, rule)

    def alternatives(self) -> tuple[str, int | None]:
        """The field that asks for the likeliest tokens at each position, and how many. None asks for no log-probs."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: list[str] | list[list[int]]
    max_tokens: Length = 16
    logprobs: Count | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt_or_several(cls, prompt: Any) -> Any:
        def is_ids(value: Any) -> bool:
            return isinstance(value, list) and set(map(type, value)) == {int}

        if isinstance(prompt, str) or is_ids(prompt):
            return [prompt]
        if isinstance(prompt, list) and prompt:
            are_texts = set(map(type, prompt)) == {str}
            if are_texts or all(map(is_ids, prompt)):
                return prompt
        raise ValueError("must be a text, a list of token ids, or a list of either, and no list may be empty")

    def alternatives(self) -> tuple[str, int | None]:
        return "logprobs", self.logprobs


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    """With `none`, the tools are in the prompt and any call stays in the text, as TRL expects."""
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice == "auto"

    def check(self) -> None:
        super().check()
        last = self.messages[-1]
        require_field(not last.tool_calls, "messages", "must hold the results of the last tool_calls")
        rule = "must be false beside tools, whose calls may be marked by special tokens"
        require_field(not (self.reads_calls and self.skip_special_tokens), "skip_special_tokens", rule)
        require_field(self.logprobs or not self.top_logprobs, "top_logprobs", "needs logprobs to be true")
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        require_field(len(lengths) < 2, "max_tokens", "must not differ from max_completion_tokens")
        is_open = len(self.messages) > 1 and last.role == "assistant"
        for field, actual in (("continue_final_message", is_open), ("add_generation_prompt", not is_open)):
            rule = f"must be {json.dumps(actual)} here: a last message is continued if it is the assistant's"
            require_field(getattr(self, field) in (None, actual), field, rule)

    def alternatives(self) -> tuple[str, int | None]:
        return "top_logprobs", self.top_logprobs if self.logprobs else None
