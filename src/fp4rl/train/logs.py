"""The rows that a step writes about its responses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fp4rl.train.config import TrainConfig
from fp4rl.train.step import Sample, Update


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
            "text": response.text,
            "finished": response.finished,
            "weight_version": response.weight_version,
        }
        if response.loss_mask is not None:
            row["loss_mask"] = response.loss_mask.astype(int).tolist()
        if sample.extras:
            row["extras"] = sample.extras
        yield row


def _telling_samples(samples: Sequence[Sample], group_size: int) -> Sequence[Sample]:
    """The best and the worst response of the first group whose rewards differ, or else the very first response."""
    for start in range(0, len(samples), group_size):
        group = samples[start : start + group_size]
        if any(sample.advantage for sample in group):
            rewarded = [sample for sample in group if not math.isnan(sample.reward)]
            ranked = sorted(rewarded, key=lambda sample: -sample.advantage)
            return [ranked[0], ranked[-1]]
    return samples[:1]


def sample_rows(
    step: int, samples: Sequence[Sample], config: TrainConfig, for_math: bool
) -> Iterator[dict[str, Any]]:
    for sample in _telling_samples(samples, config.group_size):
        if sample.attempt is None:
            continue
        row: dict[str, Any] = {"step": step, "reward": sample.reward}
        if sample.rewards:
            row["rewards"] = sample.rewards
        row["finished"] = sample.response.finished
        row["prompt"] = config.messages(sample.attempt.problem, for_math)
        row["completion"] = sample.attempt.messages
        yield row
