"""TRIAGE's calibrated gate: thresholds fitted on a run's own first updates, and then frozen."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.objectives.tokens import Tokens, segment_means, segment_sums
from fp4rl.objectives.triage import GATE_SEGMENT, Ramp

_QUANTILES = (0.99, 0.999)


class GateCalibration(NamedTuple):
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
