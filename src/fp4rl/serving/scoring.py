"""The log-probs of tokens that are given, from one pass of the model."""

from dataclasses import replace

import numpy as np
import torch

from fp4rl.backends import PackedLayout
from fp4rl.models import Decoder, Pass
from fp4rl.nn.vocabulary import logprobs_at
from fp4rl.response import Response


def _scored(
    model: Decoder, hidden: torch.Tensor, tokens: Response, temperature: float, count: int
) -> Response:
    """Each row of `hidden` predicts one of the tokens."""
    if not len(tokens):
        return tokens
    divisor = model.effective_temperature(temperature)
    targets = torch.from_numpy(tokens.token_ids).to(model.device)
    size = model.head.chunk_tokens()
    parts = []
    for rows, own in zip(hidden.split(size), targets.split(size), strict=True):
        logits = model.head.logits(rows)
        scores = model.backend.score(logits, own, divisor)
        ids = logits.topk(min(count, model.config.vocabulary)).indices
        parts.append((scores.logprobs, ids.int(), logprobs_at(logits, ids, scores.log_normalizer, divisor)))
    logprobs, top_ids, top_logprobs = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
    return replace(tokens, sampler_logprobs=logprobs, top_ids=top_ids, top_logprobs=top_logprobs)


@torch.no_grad()
def score_with_prompt(
    model: Decoder, response: Response, temperature: float, count: int
) -> tuple[Response, Response]:
    """The prompt from its second token on, and the response, each with the `count` likeliest tokens at each place.

    The prompt is scored at temperature 1, since nothing sampled it. The response keeps its own log-probs.
    """
    prompt = Response(response.prompt_ids[:1], np.array(response.prompt_ids[1:], np.int64))
    inputs = [*response.prompt_ids, *response.token_ids.tolist()][:-1]
    if not inputs:
        return prompt, response
    layout = PackedLayout([(0, [len(inputs)])], model.device)
    hidden = model(torch.tensor(inputs, device=model.device), Pass(layout))
    prompt = _scored(model, hidden[: len(prompt)], prompt, 1.0, count)
    listed = _scored(model, hidden[len(prompt) :], response, temperature or 1.0, count)
    return prompt, replace(listed, sampler_logprobs=response.sampler_logprobs)
