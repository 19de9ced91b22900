"""What a decoding pass costs with more rows, so that drafts are verified only where they pay."""

from typing import NamedTuple

from fp4rl.backends import PagedCache
from fp4rl.models import Decoder
from fp4rl.sampler.drafts import drafter, fitting, prediction_head


class _Speeds(NamedTuple):
    layer_seconds: float
    """Whatever the work."""
    bytes_per_second: float
    flops: float
    """Of BF16 products. FP8 ones count half."""
    rereading: float
    """What one more row of a sequence adds to its attention, as a share of the first."""
    drafting_seconds: float


# Fitted to an H200, and to two cores in exact mode. Only their proportions matter.
_SPEEDS = {"cuda": _Speeds(32e-6, 3.4e12, 5e14, 0.07, 1.6e-4), "cpu": _Speeds(2e-3, 1.5e9, 2.5e10, 1.0, 2e-3)}
_DRAFTER_STEP_SECONDS = 1.2e-4
_UPDATE_SECONDS = 3e-3
_FORGOTTEN_AFTER = 256
"""Bursts, so that one unlucky timing does not rule a size out for good."""


class PassSize(NamedTuple):
    sequences: int
    cached_tokens: int
    """Of all sequences together."""
    rows: int
    """With padding."""
    has_drafts: bool


class PassCosts:
    """An estimate from the model's shape, which a GPU's timings correct for each number of rows."""

    def __init__(
        self, model: Decoder, cache: PagedCache, has_drafter: bool, has_prediction_head: bool = False
    ) -> None:
        self._speeds = speeds = _SPEEDS[model.device.type]
        config = model.config
        self._routed_share = config.experts.top_k / config.experts.count if config.experts else 1.0
        self._dense_bytes = model.expanded_bytes(model.head)
        self._expert_bytes = 0
        for layer in model.projections().values():
            if layer.weight.dim() == 3:
                self._expert_bytes += model.expanded_bytes(layer)
            else:
                self._dense_bytes += model.expanded_bytes(layer)
        self._cache = cache
        self._fixed_seconds = len(config.layers) * speeds.layer_seconds
        self._drafting_seconds = speeds.drafting_seconds + has_drafter * drafter.DEPTH * _DRAFTER_STEP_SECONDS
        if has_prediction_head:
            head_seconds = model.expanded_bytes(model.head) / speeds.bytes_per_second
            self._drafting_seconds += prediction_head.DEPTH * (head_seconds + 2 * speeds.layer_seconds)
        weights = drafter.weight_count(config.width)
        weights += min(drafter.COLUMNS, config.vocabulary) * config.width
        self._update_seconds = _UPDATE_SECONDS + 6 * weights * drafter.DEPTH * fitting.EXAMPLES / speeds.flops
        self._corrections: dict[tuple[int, bool], tuple[float, int]] = {}
        """By rows and drafts: measured over estimated time, and the burst that last showed it."""
        self._latest_correction = 1.0
        self._bursts = 0

    def _estimate(self, size: PassSize) -> float:
        speeds = self._speeds
        touched_share = 1 - (1 - self._routed_share) ** size.rows
        reads = 1 + size.has_drafts * speeds.rereading * (size.rows / size.sequences - 1)
        cached = size.sequences * self._cache.bytes_for(size.cached_tokens // size.sequences)
        moved = self._dense_bytes + touched_share * self._expert_bytes + reads * cached
        # A weight takes two operations in BF16, and as long as one in FP8: as many as it has bytes.
        operations = size.rows * (self._dense_bytes + self._routed_share * self._expert_bytes)
        fixed = self._fixed_seconds + size.has_drafts * self._drafting_seconds
        return fixed + moved / speeds.bytes_per_second + operations / speeds.flops

    def _correction(self, size: PassSize) -> float | None:
        correction, burst = self._corrections.get((size.rows, size.has_drafts), (None, 0))
        return correction if self._bursts - burst < _FORGOTTEN_AFTER else None

    def seconds(self, size: PassSize) -> float:
        return self._estimate(size) * (self._correction(size) or self._latest_correction)

    @property
    def update_seconds(self) -> float:
        """Of the drafter's fitting."""
        return self._update_seconds * self._latest_correction

    def note_timing(self, size: PassSize, seconds: float) -> None:
        measured = seconds / self._estimate(size)
        self._latest_correction = (measured + (self._correction(size) or measured)) / 2
        self._bursts += 1
        self._corrections[size.rows, size.has_drafts] = self._latest_correction, self._bursts
