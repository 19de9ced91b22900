"""pass@k, and 95% intervals for accuracies."""

import math
from collections.abc import Sequence

_Z = 1.959964


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson_interval(share: float, count: int) -> list[float]:
    """It stays wide at 0 and 1, and is cautious for scores that are themselves means."""
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return [centre - reach if share > 0 else 0.0, centre + reach if share < 1 else 1.0]


def mean_with_interval(
    values: Sequence[float], intervals: Sequence[Sequence[float]]
) -> tuple[float, list[float]]:
    """For independent estimates, each side's distances add in squares."""
    mean = sum(values) / len(values)
    below, above = (
        math.hypot(*(bounds[side] - value for value, bounds in zip(values, intervals, strict=True)))
        / len(values)
        for side in (0, 1)
    )
    return mean, [max(mean - below, 0.0), min(mean + above, 1.0)]
