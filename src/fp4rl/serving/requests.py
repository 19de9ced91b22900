"""From a request's body to the sampler's work."""

import secrets
from typing import NamedTuple

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import ModelConfig
from fp4rl.sampler import Request, Sampling, group_requests
from fp4rl.serving.bodies import Body, ChatBody, CompletionBody
from fp4rl.serving.messages import template_turns
from fp4rl.serving.refusals import Refusal, require_field
from fp4rl.serving.settings import ServerSettings
from fp4rl.serving.text import TextRules


class Order(NamedTuple):
    requests: list[Request]
    """Each prompt's choices are together."""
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
            raise Refusal(
                400, message, "messages" if message == str(error) else "chat_template_kwargs"
            ) from None
    assert isinstance(body, CompletionBody)
    if isinstance(body.prompt[0], str):
        texts = [[{"role": "user", "content": str(text)}] for text in body.prompt]
        return tokenizer.encode_prompts(texts, chat_template=False)
    return [tuple(map(int, ids)) for ids in body.prompt]


def _length(body: Body, prompts: list[tuple[int, ...]], shape: ModelConfig, default: int) -> int:
    field = "messages" if isinstance(body, ChatBody) else "prompt"
    require_field(all(prompts), field, "must hold a token at least")
    are_known = all(min(ids) >= 0 and max(ids) < shape.vocabulary for ids in prompts)
    require_field(are_known, field, f"must hold only token ids from 0 to {shape.vocabulary - 1}")
    longest = max(map(len, prompts))
    asked = body.max_tokens or (body.max_completion_tokens if isinstance(body, ChatBody) else None)
    length = asked or max(min(default, shape.max_positions - longest), 1)
    rule = (
        f"has {longest} tokens, and with {length} more must fit the model's {shape.max_positions} positions"
    )
    require_field(longest + length <= shape.max_positions, field, rule, "context_length_exceeded")
    return length


def order_for(body: Body, shape: ModelConfig, tokenizer: Tokenizer, settings: ServerSettings) -> Order:
    settings.require_model(body.model)
    field, count = body.alternatives()
    rule = f"is {count}, but this server lists at most {settings.top_logprobs}. Start it with --top-logprobs {count}"
    require_field((count or 0) <= settings.top_logprobs, field, rule)
    are_known = all(token < shape.vocabulary for token in body.stop_token_ids)
    require_field(are_known, "stop_token_ids", f"must be below {shape.vocabulary}")
    prompts = _prompts(body, tokenizer, settings)
    length = _length(body, prompts, shape, settings.max_new_tokens)
    stop_ids = (*(() if body.ignore_eos else tokenizer.stop_ids), *body.stop_token_ids)
    rules = TextRules(
        frozenset(stop_ids),
        body.stop or (),
        body.include_stop_str_in_output,
        body.skip_special_tokens,
        continues_text=not isinstance(body, ChatBody) or body.messages[-1].role == "assistant",
        shown_stop_ids=body.stop_token_ids if body.include_stop_str_in_output else (),
    )
    if isinstance(body, ChatBody) and body.stop is None:
        rules = rules._replace(stop_texts=settings.stop_texts(), keeps_stop_text=True)
    # Stop texts are left to the event loop, since finding them takes detokenizing.
    sampling = Sampling(length, stop_ids, body.temperature, body.top_p, max(body.top_k, 0))
    seed = secrets.randbits(64) if body.seed is None else body.seed
    return Order(group_requests(prompts, body.n, seed, 0), sampling, rules)
