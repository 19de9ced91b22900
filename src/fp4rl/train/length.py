"""Choosing a run's max_new_tokens, once, from the model's first samples."""

import dataclasses
import math
from collections.abc import Sequence

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.memory import total_bytes
from fp4rl.policy import Policy
from fp4rl.policy.estimate import GIB
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Request, Sampler, Sampling
from fp4rl.tasks.data.order import DataOrder
from fp4rl.train.config import SHORTEST_CHOSEN_LENGTH, TrainConfig
from fp4rl.train.inputs import Inputs
from fp4rl.train.memory_check import estimate
from fp4rl.train.rollouts import training_sampling

_LONGEST_ON_A_GPU = 16384
_LONGEST_ON_A_CPU = 4096
_LEAST_SAMPLES = 16
_MOST_SAMPLES = 64
# The slowest tenth is not waited for, since a few responses of any model run on without end.
_SHARE_TO_END = 0.9
# For that tenth, and because RL often makes responses longer.
_HEADROOM = 1.5
_MULTIPLE = 256


def longest_allowed(config: TrainConfig, inputs: Inputs, ranks: int, card_gib: float | None) -> int:
    """Within the model's positions, a cache that was given, and the card. A CPU has no `card_gib`."""
    longest_prompt = max(len(prompt.ids) for prompt in inputs.prompts_and_held_out())
    # A dialogue's later turns need positions too.
    taken = max(longest_prompt, inputs.positions // 2) if config.has_dialogues else longest_prompt
    length = min(inputs.positions - taken, _LONGEST_ON_A_CPU if card_gib is None else _LONGEST_ON_A_GPU)
    if config.cache_tokens:
        # A prompt and its response each end in a page that may be nearly empty.
        length = min(length, max(config.cache_tokens - longest_prompt - 2 * PAGE_TOKENS, 1))
    while card_gib is not None and length > SHORTEST_CHOSEN_LENGTH:
        if estimate(dataclasses.replace(config, max_new_tokens=length), inputs, ranks, card_gib).fits:
            break
        length = max(length * 3 // 4, SHORTEST_CHOSEN_LENGTH)
    return length


def _shortest_lengths(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> list[int]:
    """In order. One that is cut off has the limit."""
    wanted = math.ceil(_SHARE_TO_END * len(requests))
    unfinished = set()
    lengths: list[int] = []

    def could_be_among_them(ticket: int) -> bool:
        # With drafts, a longer response may end before a shorter one.
        return len(lengths) < wanted or sampler.so_far(ticket, lengths[wanted - 1] - 1) is None

    try:
        for request in requests:
            unfinished.add(sampler.add(request, sampling))
        while any(map(could_be_among_them, unfinished)):
            ended = sampler.step()
            unfinished -= ended.keys()
            lengths = sorted([*lengths, *map(len, ended.values())])
    finally:
        for ticket in unfinished:
            sampler.abort(ticket)
    return lengths[:wanted]


def choose_length(policy: Policy, config: TrainConfig, inputs: Inputs) -> tuple[int, str]:
    """The length, and a sentence that explains it. Ranks may differ in it, so the caller takes the first one's."""
    device = policy.model.device
    card_gib = total_bytes(device) / GIB if device.type == "cuda" else None
    longest = longest_allowed(config, inputs, policy.world.size, card_gib)
    if longest <= SHORTEST_CHOSEN_LENGTH:
        return longest, f"Length limit: {longest:,} tokens, the most that fits"
    count = min(max(config.prompts_per_step * config.group_size, _LEAST_SAMPLES), _MOST_SAMPLES)
    drawn = DataOrder(len(inputs.prompts), config.seed).take(count)
    # Steps count from 1, so these streams are no step's.
    requests = policy.requests([inputs.prompts[index].ids or (0,) for index in drawn], 1, seed=0)
    with seeded(config.seed, "length"):
        sampling = training_sampling(policy, config, longest)
        needed = _shortest_lengths(policy.sampler, requests, sampling)[-1]
    if needed == longest:
        return longest, (
            f"Length limit: {longest:,} tokens, the most that is chosen here. Over a tenth of {count} first samples "
            "ran longer"
        )
    roomy = math.ceil(_HEADROOM * needed / _MULTIPLE) * _MULTIPLE
    length = min(max(roomy, SHORTEST_CHOSEN_LENGTH), longest)
    return (
        length,
        f"Length limit: {length:,} tokens. Nine tenths of {count} first samples ended within {needed:,}",
    )
