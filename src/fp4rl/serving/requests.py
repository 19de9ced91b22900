"""From a request's body to the sampler's work."""

import secrets
from collections.abc import Iterator
from typing import NamedTuple

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig
from fp4rl.sampler import Request, Sampling, group_requests
from fp4rl.serving.fields import ApiError, require_field
from fp4rl.serving.lengths import BoundedTokenizer, OverlongPromptError
from fp4rl.serving.messages import template_turns
from fp4rl.serving.protocol import Body, ChatBody, CompletionBody
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.text import Detokenizer, TextRules, TextStream

# These come from the pass over the prompt, and so cost the sampler nothing.
_ECHO_ALTERNATIVES = 5
_CONTEXT_TOKENS = 8


class Echo(NamedTuple):
    text: str
    offsets: list[int]
    """Where each of the prompt's tokens begins in it."""


class GenerationRequest(NamedTuple):
    body: Body
    """Without its input, which may be large."""
    choices: list[Request]
    """The sampler's request for each choice. Those of one prompt are together."""
    sampling: Sampling | None
    """None if no new token is wanted."""
    text_rules: TextRules
    echoes: list[Echo]
    """For each prompt, if the answer repeats them."""
    opening: str
    """The start of the reply, which a forced call has put at the prompt's end."""


class RequestBuilder:
    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        self._config = config
        self._tokenizer = BoundedTokenizer(tokenizer, config.max_positions)
        self._settings = settings
        self.detokenizer = Detokenizer(tokenizer)

    def build(self, body: Body) -> GenerationRequest:
        self._check(body)
        opening = ""
        try:
            if isinstance(body, ChatBody):
                prompt, opening = self._chat_prompt(body)
                prompts = self._checked_prompts(body, iter([prompt]))
            else:
                assert isinstance(body, CompletionBody)
                prompts = self._checked_prompts(body, map(self._completion_prompt, body.prompt))
        except OverlongPromptError as error:
            field = body.input_field
            raise ApiError(400, f"{field} {error}.", field, "context_length_exceeded") from None
        eos_ids = () if body.ignore_eos else self._tokenizer.stop_ids
        stop_ids = (*eos_ids, *body.stop_token_ids)
        sampling = None
        if length := self._length(body, prompts[0]):
            # Stop texts are left to the event loop, since finding them takes detokenizing.
            sampling = Sampling(length, stop_ids, body.temperature, body.top_p, max(body.top_k, 0))
        echoes = []
        if isinstance(body, CompletionBody) and body.echo:
            echoes = [self._echo(body, given, ids) for given, ids in zip(body.prompt, prompts, strict=True)]
        seed = secrets.randbits(64) if body.seed is None else body.seed
        choices = group_requests(prompts, body.n, seed, 0)
        rules = self._text_rules(body, stop_ids, opening)
        return GenerationRequest(body.without_input(), choices, sampling, rules, echoes, opening)

    def _check(self, body: Body) -> None:
        settings = self._settings
        settings.require_model(body.model)
        count = body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)
        rule = f"times the number of prompts is {count}, but "
        holds = f"this server holds {settings.capacity} responses at most"
        require_field(count <= settings.capacity, "n", rule + holds)
        allows = f"the server's --max-request-responses is {settings.max_request_responses}"
        require_field(count <= settings.max_request_responses, "n", rule + allows)
        field, listed = body.alternatives()
        most = settings.top_logprobs
        if isinstance(body, CompletionBody) and body.echo:
            most = max(most, _ECHO_ALTERNATIVES)
        rule = f"is {listed}, but this server lists at most {most}. Start it with --top-logprobs {listed}"
        require_field((listed or 0) <= most, field, rule)
        are_known = all(token < self._config.vocabulary for token in body.stop_token_ids)
        require_field(are_known, "stop_token_ids", f"must be below {self._config.vocabulary}")

    def _chat_prompt(self, body: ChatBody) -> tuple[tuple[int, ...], str]:
        """The prompt, and the start of the reply that it ends with."""
        settings = self._settings
        messages = template_turns(body.messages)
        if settings.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": settings.system_prompt})
        try:
            # A format keeps what it learns of each set of options, so each request has its own.
            chat = settings.chat_format(self._tokenizer).with_own(body.tools, body.chat_template_kwargs)
            (prompt,) = chat.prompts([messages])
            if not body.forces_call:
                return prompt, ""
            opening = chat.call_opening(body.forced_name, messages)
        except UsageError as error:
            raise ApiError(400, str(error), "messages") from None
        return self._continued(prompt, opening), opening

    def _continued(self, prompt: tuple[int, ...], text: str) -> tuple[int, ...]:
        (end,) = self._tokenizer.decode([prompt[-_CONTEXT_TOKENS:]], special_tokens=True)
        before, both, alone = self._tokenizer.encode([end, end + text, text])
        # Encoded alone, a text may gain a space.
        return prompt + (both[len(before) :] if both[: len(before)] == before else alone)

    def _completion_prompt(self, given: str | list[int]) -> tuple[int, ...]:
        if not isinstance(given, str):
            return tuple(given)
        return self._tokenizer.encode_prompts([[{"role": "user", "content": given}]], chat_template=False)[0]

    def _checked_prompts(self, body: Body, prompts: Iterator[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """One at a time, so that none is tokenized after the first that is too much."""
        field = body.input_field
        vocabulary = self._config.vocabulary
        positions = self._config.max_positions
        most_tokens = self._settings.max_request_tokens
        checked = []
        tokens = 0
        for ids in prompts:
            require_field(ids, field, "must hold a token at least")
            length = self._length(body, ids)
            rule = f"has {len(ids)} tokens, and with {length} more must fit the model's {positions} positions"
            require_field(len(ids) + length <= positions, field, rule, "context_length_exceeded")
            are_known = min(ids) >= 0 and max(ids) < vocabulary
            require_field(are_known, field, f"must hold only token ids from 0 to {vocabulary - 1}")
            tokens += body.n * (len(ids) + length)
            rule = f"and max_tokens, over all responses, exceed the server's --max-request-tokens of {most_tokens}"
            require_field(tokens <= most_tokens, field, rule)
            checked.append(ids)
        return checked

    def _length(self, body: Body, prompt: tuple[int, ...]) -> int:
        if isinstance(body, CompletionBody):
            return body.max_tokens
        assert isinstance(body, ChatBody)
        room = max(self._config.max_positions - len(prompt), 1)
        return body.max_tokens or body.max_completion_tokens or min(self._settings.max_new_tokens, room)

    def _text_rules(self, body: Body, stop_ids: tuple[int, ...], opening: str) -> TextRules:
        opens_turn = isinstance(body, ChatBody) and not body.continues_last_message and not opening
        rules = TextRules(
            stop_ids=frozenset(stop_ids),
            stop_texts=body.stop or (),
            keeps_stop_text=body.include_stop_str_in_output,
            skips_special_tokens=body.skip_special_tokens,
            continues_text=not opens_turn,
            shown_stop_ids=body.stop_token_ids if body.include_stop_str_in_output else (),
        )
        if isinstance(body, ChatBody) and body.stop is None:
            return rules._replace(stop_texts=self._settings.stop_texts(), keeps_stop_text=True)
        return rules

    def _echo(self, body: Body, given: object, ids: tuple[int, ...]) -> Echo:
        is_text = isinstance(given, str)
        stream = TextStream(
            self.detokenizer, TextRules(skips_special_tokens=body.skip_special_tokens and not is_text)
        )
        decoded = stream.add(ids, is_last=True)
        if not isinstance(given, str):
            return Echo(decoded, stream.offsets)
        # A text comes back as it was sent, without the BOS that was put before it.
        added = max(decoded.find(given), 0)
        return Echo(given, [min(max(offset - added, 0), len(given)) for offset in stream.offsets])
