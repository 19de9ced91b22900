"""From a request's body to the sampler's work."""

import secrets
from typing import NamedTuple

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig
from fp4rl.sampler import Request, Sampling, group_requests
from fp4rl.serving.protocol import ApiError, Body, ChatBody, CompletionBody, require_field, template_turns
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.text import TextRules


class GenerationRequest(NamedTuple):
    choices: list[Request]
    """The sampler's request for each choice. Those of one prompt are together."""
    sampling: Sampling
    text_rules: TextRules


def choice_count(body: Body) -> int:
    return body.n * (len(body.prompt) if isinstance(body, CompletionBody) else 1)


def _prompts(body: Body, tokenizer: Tokenizer, settings: ServerSettings) -> list[tuple[int, ...]]:
    if isinstance(body, ChatBody):
        messages = template_turns(body.messages)
        try:
            return [settings.encode_chat(tokenizer, messages, body.chat_template_kwargs, body.tools)]
        except UsageError as error:
            message = str(error).replace("template_options", "chat_template_kwargs", 1)
            field = "messages" if message == str(error) else "chat_template_kwargs"
            raise ApiError(400, message, field) from None
    assert isinstance(body, CompletionBody)
    if isinstance(body.prompt[0], str):
        texts = [[{"role": "user", "content": str(text)}] for text in body.prompt]
        return tokenizer.encode_prompts(texts, chat_template=False)
    return [tuple(map(int, ids)) for ids in body.prompt]


def _length(body: Body, prompts: list[tuple[int, ...]], config: ModelConfig, default: int) -> int:
    field = "messages" if isinstance(body, ChatBody) else "prompt"
    require_field(all(prompts), field, "must hold a token at least")
    are_known = all(min(ids) >= 0 and max(ids) < config.vocabulary for ids in prompts)
    require_field(are_known, field, f"must hold only token ids from 0 to {config.vocabulary - 1}")
    longest = max(map(len, prompts))
    asked = body.max_tokens
    if asked is None and isinstance(body, ChatBody):
        asked = body.max_completion_tokens
    length = asked or max(min(default, config.max_positions - longest), 1)
    rule = (
        f"has {longest} tokens, and with {length} more must fit the model's {config.max_positions} positions"
    )
    require_field(longest + length <= config.max_positions, field, rule, "context_length_exceeded")
    return length


def generation_request(
    body: Body, config: ModelConfig, tokenizer: Tokenizer, settings: ServerSettings
) -> GenerationRequest:
    settings.require_model(body.model)
    field, count = body.alternatives()
    rule = f"is {count}, but this server lists at most {settings.top_logprobs}. Start it with --top-logprobs {count}"
    require_field((count or 0) <= settings.top_logprobs, field, rule)
    are_known = all(token < config.vocabulary for token in body.stop_token_ids)
    require_field(are_known, "stop_token_ids", f"must be below {config.vocabulary}")
    prompts = _prompts(body, tokenizer, settings)
    length = _length(body, prompts, config, settings.max_new_tokens)
    eos_ids = () if body.ignore_eos else tokenizer.stop_ids
    stop_ids = (*eos_ids, *body.stop_token_ids)
    rules = TextRules(
        stop_ids=frozenset(stop_ids),
        stop_texts=body.stop or (),
        keeps_stop_text=body.include_stop_str_in_output,
        skips_special_tokens=body.skip_special_tokens,
        continues_text=not isinstance(body, ChatBody) or body.messages[-1].role == "assistant",
        shown_stop_ids=body.stop_token_ids if body.include_stop_str_in_output else (),
    )
    if isinstance(body, ChatBody) and body.stop is None:
        rules = rules._replace(stop_texts=settings.stop_texts(), keeps_stop_text=True)
    # Stop texts are left to the event loop, since finding them takes detokenizing.
    sampling = Sampling(length, stop_ids, body.temperature, body.top_p, max(body.top_k, 0))
    seed = secrets.randbits(64) if body.seed is None else body.seed
    return GenerationRequest(group_requests(prompts, body.n, seed, 0), sampling, rules)
