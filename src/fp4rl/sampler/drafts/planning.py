"""How many rows a burst's passes get, and how much time is left over for fitting the drafter."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fp4rl.sampler.burst import Decoded
from fp4rl.sampler.drafts.costs import PassCosts, PassSize
from fp4rl.sampler.sequence import SequenceState
from fp4rl.sampler.verifying import LONGEST_RUN

_ROWS_PER_SEQUENCE = (1.25, 1.5, 2, 3, 4, 6, LONGEST_RUN)
_MOST_ROWS, _MOST_SORTED_ROWS = 768, 256
"""So that their logits fit beside the cache. Top-p without top-k sorts them, in fifteen times the memory."""
_LEAST_GAIN = 1.05
"""Estimates are rough, so a smaller one is not worth a try."""
_LEAST_FORECASTS = 64
# Fitting gets a little of all time, so that it can begin, and more of what drafts save.
_SHARE_OF_SPENT, _SHARE_OF_SAVED = 0.0025, 0.1
_MOST_CREDITED_UPDATES = 8


class Planner:
    def __init__(self, costs: PassCosts, padded: Callable[[int], int]) -> None:
        """`padded` rounds a number of rows up to one that a pass can have."""
        self.costs = costs
        self._padded = padded
        self._forecasts: NDArray[np.float32] = np.zeros((0, LONGEST_RUN - 1), np.float32)
        """For the latest drafts, newest first: the chance that each token and all before it are right."""
        self._credit = 0.0
        """Seconds."""

    def _plain(self, sequences: int, cached_tokens: int) -> PassSize:
        return PassSize(sequences, cached_tokens, self._padded(sequences), has_drafts=False)

    def choose(self, running: Sequence[SequenceState]) -> PassSize:
        """The size with the most tokens a second, if the likeliest drafts get the spare rows."""
        sequences = len(running)
        cached_tokens = sum(len(sequence.prefix.tokens) + sequence.generated for sequence in running)
        best = self._plain(sequences, cached_tokens)
        # What a sequence would gain in a pass if every draft got a row. Without forecasts that is 1.
        most_tokens = 1 + self._forecasts.sum() / max(len(self._forecasts), 1)
        if most_tokens < _LEAST_GAIN:
            return best
        best_rate = _LEAST_GAIN * sequences / self.costs.seconds(best)
        gains = np.cumsum(-np.sort(-self._forecasts.ravel()))
        scale = len(self._forecasts) / sequences
        sorts = any(each.sampling.top_p < 1 and not each.sampling.top_k for each in running)
        for rows in sorted({self._padded(math.ceil(sequences * each)) for each in _ROWS_PER_SEQUENCE}):
            if rows > (_MOST_SORTED_ROWS if sorts else _MOST_ROWS):
                break
            size = PassSize(sequences, cached_tokens, rows, has_drafts=True)
            spare = min(math.ceil((rows - sequences) * scale), len(gains))
            rate = (sequences + gains[spare - 1] / scale) / self.costs.seconds(size)
            if rate > best_rate:
                best, best_rate = size, rate
        return best

    def note_burst(self, size: PassSize, passes: int, decoded: Decoded) -> None:
        if decoded.chances is not None:
            kept = max(len(decoded.chances), _LEAST_FORECASTS)
            self._forecasts = np.concatenate([decoded.chances, self._forecasts])[:kept]
        if decoded.seconds is not None:
            self.costs.note_timing(size, decoded.seconds / passes)
        spent = passes * self.costs.seconds(size)
        plain = float(decoded.counts.mean()) * self.costs.seconds(
            self._plain(size.sequences, size.cached_tokens)
        )
        earned = _SHARE_OF_SPENT * spent + _SHARE_OF_SAVED * max(plain - spent, 0)
        self._credit = min(self._credit + earned, _MOST_CREDITED_UPDATES * self.costs.update_seconds)

    def pay_for_update(self) -> bool:
        """Whether there was time for one."""
        if self._credit < self.costs.update_seconds:
            return False
        self._credit -= self.costs.update_seconds
        return True
