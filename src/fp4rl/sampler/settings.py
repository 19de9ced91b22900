"""What to sample, and each response's own random stream."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.sampler.stops import StopTexts

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


Speculate = Literal["auto", "copy", "off"]


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings:
    speculate: Speculate = "auto"
    """Guess tokens ahead, which is faster and changes none. `copy` takes guesses from the prompt and its responses,
    and `auto` also fits a small drafter on a GPU."""

    def __post_init__(self) -> None:
        require_choice("speculate", self.speculate, get_args(Speculate))


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    """0 is greedy, and reports log-probs at temperature 1."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token. With either filter, log-probs are normalized over the kept set."""
    stop_texts: StopTexts | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "temperature", "top_k")
        require_setting(self, "top_p", 0 < self.top_p <= 1, "be above 0 and at most 1")

    @property
    def is_cut(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0)


class Request(NamedTuple):
    prompt_ids: tuple[int, ...]
    stream: int
    """64 bits that decide all of the response's randomness."""


def group_requests(
    prompts: Sequence[Sequence[int]],
    group_size: int,
    seed: int,
    step: int,
    seen: Counter[tuple[int, ...]] | None = None,
) -> list[Request]:
    """Streams that depend only on the seed, the step, the prompt and the place in its group.

    A prompt that comes again in a step continues its group's places; `seen` carries that count across calls.
    """
    seen = Counter() if seen is None else seen
    requests = []
    for prompt in map(tuple, prompts):
        key = f"{seed} {step} ".encode() + np.array(prompt, "<i8").tobytes()
        shared = hashlib.blake2b(key, digest_size=8)
        for place in range(seen[prompt], seen[prompt] + group_size):
            own = shared.copy()
            own.update(place.to_bytes(8, "little"))
            requests.append(Request(prompt, int.from_bytes(own.digest(), "little")))
        seen[prompt] += group_size
    return requests


def stream_uniforms(streams: NDArray[np.uint64], indices: NDArray[np.int64]) -> NDArray[np.float64]:
    """The numbers in [0, 1) at `indices` of SplitMix64 streams."""
    state = streams + (indices.astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    # The top 53 bits are as many as an FP64 number holds.
    return (state >> np.uint64(11)).astype(np.float64) * 2.0**-53
