"""Statistics of the gap. They add up over batches in constant memory, so a file of any size can stream through."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fp4rl.objectives.tokens import Tokens, Totals
from fp4rl.objectives.triage import GATE_SEGMENT, TAIL_GAP, Ramp, gate_weights, repair_penalties

Floats = NDArray[np.float64]

REGIONS = {"good_above": (1, 1), "good_below": (1, -1), "bad_above": (-1, 1), "bad_below": (-1, -1)}
"""The signs of advantage and gap. `above` means that the learner's log-prob is above the sampler's."""

_TAIL_SHARE = 0.05
# Keeps a squared weight finite.
_LOG_WEIGHT_LIMIT = 300.0


def padded_tokens(
    learner: Sequence[ArrayLike],
    sampler: Sequence[ArrayLike],
    advantages: ArrayLike | None = None,
    masks: Sequence[ArrayLike] | None = None,
) -> Tokens:
    """FP64 tokens from one list of log-probs for each response."""
    lengths = np.array([np.size(row) for row in learner])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros((2, *mask.shape))
    for side, rows in zip(padded, (learner, sampler), strict=True):
        side[mask] = np.concatenate(rows)
    if masks is not None:
        mask[mask.copy()] = np.concatenate(masks)
    signed = np.zeros(len(mask)) if advantages is None else np.asarray(advantages, dtype=np.float64)
    return Tokens.of(*map(torch.from_numpy, (padded[0], padded[1], signed, mask)))


class Histogram:
    """Quantiles to within 0.25%, or 3e-7 near zero, which is itself exact."""

    _UNIT = 1e-4
    _STEPS = 200
    _REACH = 5000

    def __init__(self) -> None:
        self.counts = np.zeros(2 * self._REACH + 1, dtype=np.int64)

    def add(self, values: Floats) -> None:
        bins = np.rint(np.arcsinh(values / self._UNIT) * self._STEPS).clip(-self._REACH, self._REACH)
        self.counts += np.bincount(bins.astype(np.int64) + self._REACH, minlength=len(self.counts))

    def quantile(self, share: float, of_sizes: bool = False) -> float:
        counts = self.counts
        zero = self._REACH
        if of_sizes:
            counts = np.append(counts[zero], counts[zero + 1 :] + counts[zero - 1 :: -1])
            zero = 0
        total = counts.cumsum()
        if not total[-1]:
            return math.nan
        return math.sinh((int(np.searchsorted(total, share * total[-1])) - zero) / self._STEPS) * self._UNIT


class _EffectiveShare:
    """(Σw)² / (N·Σw²), from the weights' logarithms."""

    def __init__(self) -> None:
        self.count = 0
        self.log_sum = -math.inf
        self.log_squares = -math.inf

    def add(self, logs: Floats) -> None:
        top = logs.max()
        weights = np.exp(logs - top)
        self.count += len(logs)
        self.log_sum = np.logaddexp(self.log_sum, top + np.log(weights.sum()))
        self.log_squares = np.logaddexp(self.log_squares, 2 * top + np.log(np.square(weights).sum()))

    def value(self) -> float:
        return math.exp(2 * self.log_sum - self.log_squares) / self.count if self.count else math.nan


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan


def _share_in_worst_segments(segments_by_count: NDArray[np.int64]) -> float:
    """The share of tail tokens that the 5% of segments with most of them hold."""
    worst_first = segments_by_count[::-1]
    counts = np.arange(len(segments_by_count))[::-1]
    wanted = math.ceil(_TAIL_SHARE * worst_first.sum())
    taken = np.diff(np.minimum(worst_first.cumsum(), wanted), prepend=0)
    return _ratio(float(taken @ counts), float(worst_first @ counts))


class GapStatistics:
    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.largest = 0.0
        self.gaps = Histogram()
        self._sequence_sums = Histogram()
        self._sequence_means = Histogram()
        self._token_ess = _EffectiveShare()
        self._sequence_ess = _EffectiveShare()
        self._segments_by_tail_count = np.zeros((2, GATE_SEGMENT + 1), dtype=np.int64)

    @torch.no_grad()
    def add(self, tokens: Tokens, ramp: Ramp | None = None) -> None:
        """Unmasked values must be finite."""
        if not tokens.mask.any():
            return
        penalties = repair_penalties(tokens)
        on_device = {
            "gated": (gate_weights(tokens, ramp) < 1).sum(),
            "repaired": (penalties > 0).sum(),
            "repair_loss": penalties.sum(),
            "repair_segments": Totals.of(tokens.mask).repair_segments,
        }
        mask = tokens.mask.cpu().numpy()
        padded = tokens.gap.cpu().numpy()
        gap = padded[mask].astype(np.float64)
        lengths = mask.sum(1)
        sizes = np.abs(gap)
        totals = padded.sum(1, dtype=np.float64)[lengths > 0]
        limited = np.minimum(gap, _LOG_WEIGHT_LIMIT)
        sums = {
            "tokens": len(gap),
            "responses": len(totals),
            "gap": gap.sum(),
            "size": sizes.sum(),
            "k3": (np.expm1(limited) - limited).sum(),
            "deep": np.count_nonzero(gap < TAIL_GAP),
        }
        for name, value in (sums | on_device).items():
            self.sums[name] += float(value)
        self.largest = max(self.largest, float(sizes.max()))
        self.gaps.add(gap)
        self._sequence_sums.add(totals)
        self._sequence_means.add(totals / lengths[lengths > 0])
        self._token_ess.add(gap)
        self._sequence_ess.add(totals)
        self._add_regions(padded, tokens.advantages[:, 0].cpu().numpy(), lengths)
        self._add_tail(gap, mask)

    def _add_regions(self, gap: Floats, advantages: Floats, lengths: NDArray[np.int64]) -> None:
        by_sign = {1: (gap > 0).sum(1), -1: (gap < 0).sum(1)}
        for region, (advantage_sign, gap_sign) in REGIONS.items():
            counts = by_sign[gap_sign] * (np.sign(advantages) == advantage_sign)
            self.sums[region] += float(counts.sum())
            self.sums[f"{region}_mass"] += float(counts @ np.abs(advantages))
            self.sums[f"{region}_mass_per_length"] += float(counts @ (np.abs(advantages) / lengths.clip(1)))

    def _add_tail(self, gap: Floats, mask: NDArray[np.bool_]) -> None:
        """Tail tokens are those below the 5% quantile of everything added so far."""
        in_tail = gap < min(self.gaps.quantile(_TAIL_SHARE), 0)
        if not in_tail.any():
            return
        rows, positions = mask.nonzero()
        segments = rows * -(-mask.shape[1] // GATE_SEGMENT) + positions // GATE_SEGMENT
        in_use = np.bincount(segments) > 0
        shuffled = np.random.default_rng(0).choice(len(gap), in_tail.sum(), replace=False)
        for total, chosen in zip(self._segments_by_tail_count, (in_tail, shuffled), strict=True):
            counts = np.bincount(segments[chosen], minlength=len(in_use))[in_use]
            total += np.bincount(counts, minlength=len(total))

    def summary(self) -> dict[str, float]:
        """NaN where a ratio has nothing to divide by."""
        sums = self.sums
        count = max(self.sums["tokens"], 1)
        concentration, by_chance = map(_share_in_worst_segments, self._segments_by_tail_count)
        return {
            "gap_mean_abs": sums["size"] / count,
            "gap_max_abs": self.largest,
            "gap_abs_p99": self.gaps.quantile(0.99, of_sizes=True),
            **{f"gap_p{percent:02}": self.gaps.quantile(percent / 100) for percent in (1, 5, 95, 99)},
            "deep_tail_share": sums["deep"] / count,
            "kl_k1": 0.0 - sums["gap"] / count,
            "kl_k3": sums["k3"] / count,
            "ess_token": self._token_ess.value(),
            "ess_sequence": self._sequence_ess.value(),
            "sequence_weight_median": math.exp(min(self._sequence_sums.quantile(0.5), _LOG_WEIGHT_LIMIT)),
            "geometric_weight_median": math.exp(min(self._sequence_means.quantile(0.5), _LOG_WEIGHT_LIMIT)),
            **{f"region_{region}": sums[region] / count for region in REGIONS},
            "asymmetry": _ratio(sums["bad_below_mass"], sums["good_above_mass"]),
            "asymmetry_per_length": _ratio(
                sums["bad_below_mass_per_length"], sums["good_above_mass_per_length"]
            ),
            "tail_concentration": concentration,
            "tail_concentration_shuffled": by_chance,
            "gate_share": sums["gated"] / count,
            "repair_share": sums["repaired"] / max(sums["repair_segments"], 1),
            "repair_loss": sums["repair_loss"] / max(sums["repair_segments"], 1),
        }


def gap_statistics(tokens: Tokens, ramp: Ramp | None = None) -> dict[str, float]:
    """One batch's statistics. If a log-prob is not finite, all of them are NaN."""
    statistics = GapStatistics()
    if not tokens.gap.isfinite().all():
        return dict.fromkeys(statistics.summary(), math.nan)
    statistics.add(tokens, ramp)
    return statistics.summary()
