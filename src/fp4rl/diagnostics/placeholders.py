"""Log-probs that a trainer wrote where it had none."""

import numpy as np

from fp4rl.objectives.statistics import Floats

# No sampled token is this unlikely, and -100 is torch's index for "ignore".
_SENTINELS_FROM, _IGNORE_INDEX = -999.0, -100.0
# A run of exact zeros of this length is made up, if the other side has a log-prob below this in it. Top-p makes
# zeros too, but only for tokens that the learner gives a probability of at least p.
_IMPLAUSIBLE_RUNS = ((4, -2.5), (16, -0.7), (32, -0.25))
_LEAST_WHOLE_RESPONSE, _NOT_CERTAIN = 8, -5e-3


def _made_up_zeros(own: Floats, other: Floats) -> np.ndarray:
    is_zero = own == 0
    if (
        is_zero.all()
        and len(own)
        and other.min() < (_NOT_CERTAIN if len(own) >= _LEAST_WHOLE_RESPONSE else -0.7)
    ):
        return is_zero
    found = np.zeros(len(own), bool)
    spans = np.flatnonzero(np.diff(is_zero, prepend=False, append=False)).reshape(-1, 2)
    for start, end in spans[spans[:, 1] - spans[:, 0] >= _IMPLAUSIBLE_RUNS[0][0]]:
        least = other[start:end].min()
        found[start:end] = any(end - start >= length and least < limit for length, limit in _IMPLAUSIBLE_RUNS)
    return found


def placeholders(learner: Floats, sampler: Floats) -> np.ndarray:
    """Which tokens have one on either side."""
    both = np.stack([learner, sampler])
    found: np.ndarray = ((both <= _SENTINELS_FROM) | (both == _IGNORE_INDEX)).any(0)
    learner, sampler = np.where(found, -1e-9, both)
    return found | _made_up_zeros(sampler, learner) | _made_up_zeros(learner, sampler)
