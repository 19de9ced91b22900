"""The rows that a step writes about its responses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fp4rl.train.config import TrainConfig
from fp4rl.train.loop.batch import Sample
from fp4rl.train.loop.engine import Update


def rollout_rows(step: int, samples: Sequence[Sample], update: Update) -> Iterator[dict[str, Any]]:
    for sample, scored in zip(samples, update.tokens.logprobs.cpu().numpy(), strict=True):
        response = sample.response
        learner_logprobs = np.zeros(len(response), scored.dtype)
        learner_logprobs[response.sampled] = scored[: response.sampled_count]
        row = {
            "step": step,
            "prompt_ids": response.prompt_ids,
            "token_ids": response.token_ids.tolist(),
            "sampler_logprobs": response.sampler_logprobs.tolist(),
            "learner_logprobs": learner_logprobs.tolist(),
            "advantage": sample.advantage,
            "reward": sample.reward,
            "text": sample.text,
            "finished": response.finished,
            "weight_version": step - 1,
        }
        row |= {} if response.loss_mask is None else {"loss_mask": response.loss_mask.astype(int).tolist()}
        yield row | ({"extras": sample.extras} if sample.extras else {})


def sample_rows(
    step: int, samples: Sequence[Sample], config: TrainConfig, for_math: bool
) -> Iterator[dict[str, Any]]:
    """The best and the worst response of the first group whose rewards differ, or else the very first response."""
    groups = (samples[at : at + config.group_size] for at in range(0, len(samples), config.group_size))
    group = next((group for group in groups if any(sample.advantage for sample in group)), ())
    ranked = sorted((sample for sample in group if not math.isnan(sample.reward)), key=lambda s: -s.advantage)
    for sample in [*ranked[:1], *ranked[1:][-1:]] or samples[:1]:
        if sample.attempt:
            yield {
                "step": step,
                "reward": sample.reward,
                **({"rewards": sample.rewards} if sample.rewards else {}),
                "finished": sample.response.finished,
                "prompt": config.messages(sample.attempt.problem, for_math),
                "completion": sample.attempt.messages,
            }
