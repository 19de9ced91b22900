"""TRIAGE's gate and repair (arXiv 2610.07043), with the paper's settings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.objectives.tokens import REPAIR_SEGMENT, Tokens, segment_means, segment_sums

GATE_SEGMENT = 64
_SEVERE_MEAN, _SEVERE_WEIGHT = -1.5, 0.1
_MILD_MEAN, _MILD_WEIGHT = -0.5, 0.3
TAIL_GAP, _TAIL_TOKENS = -6.0, 2
_REPAIR_MARGIN, _REPAIR_BETA_SQUARED = 0.03, 0.0005
_QUANTILES = (0.99, 0.999)


class Ramp(NamedTuple):
    """The depths, minus a segment's mean gap, between which its weight falls from 1 to 0.1."""

    start: float
    end: float


def _weights_by_mean(mean: Tensor, ramp: Ramp | None) -> Tensor:
    if ramp is None:
        mild = torch.ones_like(mean).masked_fill(mean < _MILD_MEAN, _MILD_WEIGHT)
        return mild.masked_fill(mean < _SEVERE_MEAN, _SEVERE_WEIGHT)
    along = ((-mean - ramp.start) / (ramp.end - ramp.start)).clamp(max=1)
    return torch.where(-mean > ramp.start, 1 - (1 - _SEVERE_WEIGHT) * along, 1)


def gate_weights(tokens: Tokens, ramp: Ramp | None = None) -> Tensor:
    """Below 1 for tokens with a negative gap, in segments of bad responses where the gap is deep."""
    gap = tokens.gap
    by_mean = _weights_by_mean(segment_means(gap, tokens.mask, GATE_SEGMENT), ramp)
    tail_tokens = segment_sums((gap < TAIL_GAP).to(gap.dtype), GATE_SEGMENT)
    by_tail = 1 - (1 - _SEVERE_WEIGHT) * (tail_tokens / _TAIL_TOKENS).clamp(max=1)
    weights = torch.minimum(by_mean, by_tail).repeat_interleave(GATE_SEGMENT, dim=1)[:, : gap.shape[1]]
    return torch.where((tokens.advantages < 0) & (gap < 0), weights, 1)


def repair_penalties(tokens: Tokens) -> Tensor:
    """[B, segments]: pulls the learner back up where a good response's live gap has sunk."""
    mean = segment_means(tokens.logprobs - tokens.sampler_logprobs, tokens.mask, REPAIR_SEGMENT)
    depth = (-_REPAIR_MARGIN - mean).clamp(min=0)
    # β²(√(1 + (u/β)²) − 1), written so that a small u does not cancel away.
    penalties = depth.square() / ((1 + depth.square() / _REPAIR_BETA_SQUARED).sqrt() + 1)
    return torch.where(tokens.advantages > 0, penalties, 0)


class GateCalibration(NamedTuple):
    """The gate's thresholds, fitted on a run's own first updates and then frozen."""

    depths: Tensor = torch.zeros(0)
    """Minus the mean gap of each segment of a bad response so far."""
    updates: int = 0

    def observed(self, tokens: Tokens, wanted: int) -> "GateCalibration":
        """With one more update's segments, unless `wanted` are in, or this one has none or is not finite."""
        if self.updates >= wanted:
            return self
        eligible = (tokens.advantages < 0) & (segment_sums(tokens.mask, GATE_SEGMENT) > 0)
        depths = -segment_means(tokens.gap, tokens.mask, GATE_SEGMENT)[eligible].float().cpu()
        if not len(depths) or not depths.isfinite().all():
            return self
        return GateCalibration(torch.cat([self.depths, depths]), self.updates + 1)

    def ramp(self, wanted: int) -> Ramp:
        """Until `wanted` updates are in, no mean is deep enough. Afterwards 1% of segments like theirs are."""
        if self.updates < wanted:
            return Ramp(math.inf, math.inf)
        start, end = self.depths.quantile(torch.tensor(_QUANTILES)).clamp(min=0).tolist()
        return Ramp(start, end)
