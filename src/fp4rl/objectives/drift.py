"""Warnings that a run's gap is drifting from its own early steps."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

EARLY_STEPS, RECENT_STEPS = 20, 10
_FACTOR, _STANDARD_ERRORS = 1.5, 4.0
_LEAST_KEPT_WEIGHT = 0.5
# A tail this shallow is rounding noise: it moves a token's weight by 2%.
_HARMLESS_TAIL = 0.02
_SIGNS = {"tail": "gap_p05", "asymmetry": "asymmetry_per_length"}
_ADVICE = "This has preceded collapses. Exact mode removes the gap; otherwise use --correction triage or a lower --lr."


class DriftWatch:
    """Its state follows from the rows that it has seen, so a resumed run feeds it the old ones."""

    def __init__(self) -> None:
        self._history: dict[str, list[float]] = {kind: [] for kind in _SIGNS}
        self._active: set[str] = set()

    def observe(self, row: Mapping[str, Any]) -> dict[str, str]:
        """The warnings that start at this step, by kind. One is not repeated until its cause has gone."""
        raised = {
            kind: message for kind, field in _SIGNS.items() if (message := self._drift(kind, row.get(field)))
        }
        kept = row.get("kept_weight")
        if kept is not None and kept < _LEAST_KEPT_WEIGHT:
            raised["lost_gradient"] = (
                f"the correction keeps {kept:.1%} of the tokens' weight, so most of the gradient is lost. Weights of "
                "whole sequences shrink with length: use a token-level correction such as triage or tis."
            )
        new = {kind: message for kind, message in raised.items() if kind not in self._active}
        self._active = set(raised) | (self._active & {"lost_gradient"})
        return new

    def _drift(self, kind: str, value: float | None) -> str | None:
        history = self._history[kind]
        if value is not None and math.isfinite(value):
            history.append(max(-value, 0) if kind == "tail" else value)
        if len(history) < EARLY_STEPS + RECENT_STEPS:
            return None
        early = statistics.median(history[:EARLY_STEPS])
        recent = statistics.median(history[-RECENT_STEPS:])
        noise = statistics.stdev(history[:EARLY_STEPS]) * math.sqrt(1 / EARLY_STEPS + 1 / RECENT_STEPS)
        harmless = _HARMLESS_TAIL if kind == "tail" else 0.0
        limit = max(_FACTOR * early, early + _STANDARD_ERRORS * noise, harmless)
        # A raised warning lasts until halfway back, or a value near the limit would repeat it.
        if recent <= ((early + limit) / 2 if kind in self._active else limit):
            return None
        if kind == "tail":
            return f"the gap's 5% quantile has sunk from {-early:.3g} in the first steps to {-recent:.3g}. {_ADVICE}"
        return f"the asymmetry has risen from {early:.3g} in the first steps to {recent:.3g}. {_ADVICE}"
