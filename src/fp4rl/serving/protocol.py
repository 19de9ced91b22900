"""What a request to OpenAI's API may say.

A field is implemented, or has no bearing on the reply, or is refused by name.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from fp4rl.errors import suggestion
from fp4rl.serving.fields import ApiError, Strict, require_field
from fp4rl.serving.messages import Message, NamedChoice, checked_tool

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
    "spaces_between_special_tokens": (True, False),
    "priority": (0,),
    "include_reasoning": (True,),
    "include_obfuscation": (True, False),
    "functions": ([],),
    "function_call": ("none",),
}
"""Fields that are not implemented, and the values at which they ask for nothing."""
_LABELS = (
    "user",
    "metadata",
    "request_id",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_salt",
)
_ADVICE = {
    "prompt_logprobs": "Send echo and logprobs to /v1/completions.",
    "response_format": "Decoding is not constrained, so ask for a tool call with tool_choice.",
}
_MOST_MESSAGES = 16384
# Logits divided by less could overflow, and on a GPU that would end every other response too.
_LEAST_TEMPERATURE = 1e-4

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
StopText = Annotated[str, Field(min_length=1, max_length=1024)]


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False
    """Padding, which hides the chunks' sizes within TLS. There is no TLS here."""


class Body(Strict):
    input_field: ClassVar[str]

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
    def parse(cls, raw: bytes | bytearray) -> Self:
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
            param = ".".join(map(str, first["loc"]))[:200]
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
            message += f", except as {' or '.join(map(json.dumps, neutral))}"
        message += "."
        if name in _ADVICE:
            message += f" {_ADVICE[name]}"
        elif not neutral:
            message += suggestion(name[:100], cls.model_fields)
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

    def without_input(self) -> Self:
        return self.model_copy(update={self.input_field: []})


class CompletionBody(Body):
    input_field = "prompt"

    prompt: list[str] | list[list[int]]
    max_tokens: Count = 16
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: Literal[True] = True
    """As in vLLM, a text gets the BOS that its model wants."""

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

    def check(self) -> None:
        super().check()
        require_field(self.max_tokens or self.echo, "max_tokens", "must be at least 1, unless echo is true")

    def alternatives(self) -> tuple[str, int | None]:
        return "logprobs", self.logprobs


class ChatBody(Body):
    input_field = "messages"

    messages: Annotated[list[Message], Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Annotated[dict[str, Any], AfterValidator(checked_tool)]] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    """With `none`, the tools are in the prompt and any call stays in the text, as TRL expects."""
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: Literal[False] = False
    """The template writes them."""

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_error_for_all_forms(cls, choice: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(choice)
        except ValidationError:
            raise ValueError("must be auto, none, required, or a function by its name") from None

    @property
    def reads_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def forced_name(self) -> str | None:
        """The tool that must be called, if the choice leaves only one."""
        if isinstance(self.tool_choice, NamedChoice):
            return self.tool_choice.function.name
        if self.tool_choice == "required" and len(self.tools) == 1:
            return str(self.tools[0]["function"]["name"])
        return None

    @property
    def continues_last_message(self) -> bool:
        return len(self.messages) > 1 and self.messages[-1].role == "assistant"

    def without_input(self) -> Self:
        return super().without_input().model_copy(update={"chat_template_kwargs": {}})

    def check(self) -> None:
        super().check()
        last = self.messages[-1]
        require_field(not last.tool_calls, "messages", "must hold the results of the last tool_calls")
        rule = "must be false beside tools, whose calls may be marked by special tokens"
        require_field(not (self.reads_calls and self.skip_special_tokens), "skip_special_tokens", rule)
        require_field(self.logprobs or not self.top_logprobs, "top_logprobs", "needs logprobs to be true")
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        require_field(len(lengths) < 2, "max_tokens", "must not differ from max_completion_tokens")
        is_open = self.continues_last_message
        if self.forces_call:
            names = [tool["function"]["name"] for tool in self.tools]
            is_offered = names and self.forced_name in (None, *names)
            require_field(is_offered, "tool_choice", "asks for a tool that is not among the tools")
            require_field(
                not is_open, "tool_choice", "cannot force a call while the last message is continued"
            )
        for field, actual in (("continue_final_message", is_open), ("add_generation_prompt", not is_open)):
            rule = f"must be {json.dumps(actual)} here: a last message is continued if it is the assistant's"
            require_field(getattr(self, field) in (None, actual), field, rule)

    def alternatives(self) -> tuple[str, int | None]:
        return "top_logprobs", self.top_logprobs if self.logprobs else None
