import numpy as np
import torch

from fp4rl.response import Response
from fp4rl.sampler import Sampler, Sampling, group_requests

PROMPTS = [tuple(range(5, 40)), (7,), tuple(range(100, 117))]
# About one token in twenty ends a response, so lengths vary.
STOP_IDS = tuple(range(14))


def sample(
    model,
    prompts=PROMPTS,
    group_size=3,
    max_new_tokens=24,
    temperature=0.9,
    stop_ids=STOP_IDS,
    **sampler_options,
):
    requests = group_requests(prompts, group_size, seed=0, step=1)
    return Sampler(model, **sampler_options).generate(
        requests, Sampling(max_new_tokens, stop_ids, temperature)
    )


def random_responses(prompts, lengths, vocabulary=272):
    generator = np.random.default_rng(0)
    return [
        Response(prompt, generator.integers(vocabulary, size=length), np.full(length, -5.0, dtype=np.float32))
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def sampler_logprobs(responses):
    rows = [torch.from_numpy(response.sampler_logprobs) for response in responses]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def transcripts(responses):
    return [(response.token_ids.tolist(), response.sampler_logprobs.tolist()) for response in responses]


def gradients(model):
    return {name: parameter.grad.detach().cpu().clone() for name, parameter in model.named_parameters()}


def flat_gradient(model):
    flat = torch.cat([gradient.flatten() for gradient in gradients(model).values()])
    model.zero_grad()
    return flat


def random_texts(count, length, seed=0):
    """Responses that no model sampled: `length` input positions each, the first two in the prompt alone."""
    ids = np.random.default_rng(seed).integers(272, size=(count, length + 1))
    return [Response(tuple(row[:3]), row[3:], np.zeros(length - 2, np.float32)) for row in ids]
