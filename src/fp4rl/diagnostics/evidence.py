"""Sums over a file of log-probs that tell the causes of a gap apart. They take constant memory."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fp4rl.diagnostics.logprob_files import Rollout
from fp4rl.objectives.statistics import Floats, GapStatistics, padded_tokens
from fp4rl.objectives.triage import TAIL_GAP

PROBABILITY_EDGES = (0.0, 0.001, 0.01, 0.1, 0.3, 0.6, 0.9, 0.99, 1.0)
SHIFTS = (-2, -1, 1, 2)
_POSITION_BINS = 32
_BATCH_TOKENS = 1 << 18
_WORST_RESPONSES = 8
_MOST_STEPS = 100_000
# A token is confident if both sides give it at least this, and informative unless one is all but certain.
_CONFIDENT = np.log(0.5)
_CERTAIN = -1e-5


class Sums:
    """The count, the sum and the sum of squares of some values, in bins."""

    def __init__(self, bins: int = 1) -> None:
        self.count, self.total, self.squares = np.zeros((3, bins))

    def add(self, values: Floats, bins: np.ndarray | None = None) -> None:
        bins = np.zeros(len(values), dtype=np.int64) if bins is None else bins
        size = len(self.count)
        self.count += np.bincount(bins, minlength=size)
        self.total += np.bincount(bins, values, size)
        self.squares += np.bincount(bins, np.square(values), size)

    @property
    def means(self) -> Floats:
        return self.total / self.count.clip(1)

    @property
    def mean(self) -> float:
        return float(self.total.sum() / max(self.count.sum(), 1))

    @property
    def deviation(self) -> float:
        return float(np.sqrt(max(self.squares.sum() / max(self.count.sum(), 1) - self.mean**2, 0)))

    @property
    def standard_error(self) -> float:
        count = self.count.sum()
        return float(self.deviation / np.sqrt(count - 1)) if count > 1 else np.inf


def _batches(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    batch: list[Rollout] = []
    longest = 0
    for rollout in rollouts:
        longest = max(longest, len(rollout.mask))
        if batch and (len(batch) + 1) * max(longest, 16) > _BATCH_TOKENS:
            yield batch
            batch = []
            longest = len(rollout.mask)
        batch.append(rollout)
    if batch:
        yield batch


def _probability_bins(logprobs: Floats) -> np.ndarray:
    return np.searchsorted(np.log(PROBABILITY_EDGES[1:-1]), logprobs)


class Evidence:
    def __init__(self, rollouts: Iterable[Rollout]) -> None:
        self.statistics = GapStatistics()
        bins = len(PROBABILITY_EDGES) - 1
        self.size_by_position = Sums(_POSITION_BINS)
        self.gap_by_position = Sums(_POSITION_BINS)
        self.size_by_probability = Sums(bins)
        self.gap_by_probability = Sums(bins)
        self.size_at = {place: Sums(bins) for place in ("first", "resumed", "inner", "last")}
        """By the higher of the two probabilities, which a fault on one side leaves alone.

        A resumed token follows masked ones inside a response, as a dialogue's later turns do.
        """
        self.size_when_shifted = {shift: Sums() for shift in SHIFTS}
        self.sharpness = Sums()
        """For confident tokens: the log of the probability that the learner leaves to others, over the sampler's."""
        self.certain_in_sampler_only = 0
        self.above = 0
        self.below = 0
        self.size_by_step: dict[int, Sums] = defaultdict(Sums)
        """Of the logarithm of each response's mean, so that no single response decides."""
        self.size_without_outliers = Sums()
        self.lags: dict[int, int] = defaultdict(int)
        self.has_advantages = False
        self._worst: dict[float, Rollout] = {}
        for batch in _batches(rollouts):
            self._add(batch)

    def _add(self, batch: list[Rollout]) -> None:
        learners = [rollout.learner for rollout in batch]
        samplers = [rollout.sampler for rollout in batch]
        masks = [rollout.mask for rollout in batch]
        advantages = [rollout.advantage for rollout in batch]
        self.has_advantages |= any(advantage is not None for advantage in advantages)
        signed = [advantage or 0.0 for advantage in advantages]
        tokens = padded_tokens(learners, samplers, signed, masks)
        if all(map(np.all, masks)):
            self.statistics.add(tokens)
        else:
            # As in the loss, a segment holds unmasked tokens alone.
            kept_learners = [rollout.learner[rollout.mask] for rollout in batch]
            kept_samplers = [rollout.sampler[rollout.mask] for rollout in batch]
            self.statistics.add(padded_tokens(kept_learners, kept_samplers, signed))
        learner = tokens.logprobs.numpy()
        sampler = tokens.sampler_logprobs.numpy()
        mask = tokens.mask.numpy()
        self._add_places(learner, sampler, mask)
        self._add_shapes(learner[mask], sampler[mask])
        for shift, sums in self.size_when_shifted.items():
            late, early = (learner, sampler) if shift > 0 else (sampler, learner)
            both = mask[:, abs(shift) :] & mask[:, : -abs(shift)]
            sums.add(np.abs(late[:, abs(shift) :] - early[:, : -abs(shift)])[both])
        sizes = np.abs(learner - sampler)
        for rollout, mean in zip(batch, sizes.sum(1) / mask.sum(1), strict=True):
            if rollout.step is not None and (
                rollout.step in self.size_by_step or len(self.size_by_step) < _MOST_STEPS
            ):
                self.size_by_step[rollout.step].add(np.log([mean + 1e-4]))
            if rollout.lag is not None:
                self.lags[rollout.lag] += 1
        self._keep_worst(batch, sizes.max(1))

    def _keep_worst(self, batch: list[Rollout], largest: Floats) -> None:
        """A group's responses often share their worst token, so each size of gap is kept once."""
        sizes, firsts = np.unique(largest, return_index=True)
        worst = zip(sizes[-_WORST_RESPONSES:], firsts[-_WORST_RESPONSES:], strict=True)
        found = {size: batch[index] for size, index in worst if size} | self._worst
        self._worst = dict(heapq.nlargest(_WORST_RESPONSES, found.items(), key=lambda entry: entry[0]))

    @property
    def worst(self) -> list[Rollout]:
        return list(self._worst.values())

    def _add_places(self, learner: Floats, sampler: Floats, mask: np.ndarray) -> None:
        counted = mask.cumsum(1)
        position = counted[mask] - 1
        is_last = (counted == counted[:, -1:])[mask]
        gap = (learner - sampler)[mask]
        sizes = np.abs(gap)
        _, by_position = np.frexp(position)
        by_probability = _probability_bins(sampler[mask])
        self.size_by_position.add(sizes, by_position)
        self.gap_by_position.add(gap, by_position)
        self.size_by_probability.add(sizes, by_probability)
        self.gap_by_probability.add(gap, by_probability)
        higher = _probability_bins(np.maximum(learner, sampler)[mask])
        is_first = position == 0
        is_resumed = np.diff(mask, prepend=False)[mask] & ~is_first
        follows = ~is_first & ~is_resumed
        places = {
            "first": is_first,
            "resumed": is_resumed,
            "inner": follows & ~is_last,
            "last": follows & is_last,
        }
        for place, chosen in places.items():
            self.size_at[place].add(sizes[chosen], higher[chosen])

    def _add_shapes(self, learner: Floats, sampler: Floats) -> None:
        confident = (np.minimum(learner, sampler) > _CONFIDENT) & (np.maximum(learner, sampler) < _CERTAIN)
        self.sharpness.add(np.log(np.expm1(learner[confident]) / np.expm1(sampler[confident])))
        self.certain_in_sampler_only += int(((sampler > -1e-7) & (learner < -5e-3)).sum())
        self.size_without_outliers.add(np.abs(learner - sampler)[learner - sampler >= TAIL_GAP])
        self.above += int((learner > sampler).sum())
        self.below += int((learner < sampler).sum())

    def by_position(self) -> list[dict[str, Any]]:
        edges = [0, *(2**power for power in range(_POSITION_BINS))]
        spans = [(start, end - 1) for start, end in itertools.pairwise(edges)]
        return _table(spans, self.size_by_position, self.gap_by_position)

    def by_probability(self) -> list[dict[str, Any]]:
        """By the sampler's probability of the token."""
        return _table(
            list(itertools.pairwise(PROBABILITY_EDGES)), self.size_by_probability, self.gap_by_probability
        )


def _table(spans: list[tuple[Any, Any]], sizes: Sums, gaps: Sums) -> list[dict[str, Any]]:
    return [
        {"from": start, "to": end, "tokens": int(count), "gap_mean_abs": float(size), "gap_mean": float(gap)}
        for (start, end), count, size, gap in zip(spans, sizes.count, sizes.means, gaps.means, strict=True)
        if count
    ]
