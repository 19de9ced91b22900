"""Noticing that a run has nothing to learn from."""

from collections.abc import Mapping
from typing import Any

from fp4rl.diagnostics.no_signal import has_signal, no_signal_cause

# A run gives up after this much without any signal. If one group in twenty has signal, that is a 4% chance.
_PATIENT_STEPS = 10
_PATIENT_GROUPS = 64


class SignalWatch:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._rows: list[Mapping[str, Any]] = []
        """All steps so far, while none has had signal."""
        self._earlier_steps = 0
        self.has_had_signal = False

    def observe(self, row: Mapping[str, Any], is_earlier: bool = False) -> None:
        """A step from before a resume `is_earlier`. It does not use up the patience of this start."""
        self.has_had_signal = self.has_had_signal or has_signal(row, self._settings)
        if not self.has_had_signal:
            self._rows.append(row)
            if is_earlier:
                self._earlier_steps += 1

    def cause(self) -> str | None:
        return None if self.has_had_signal else no_signal_cause(self._rows, self._settings)

    @property
    def gives_up(self) -> bool:
        recent = self._rows[self._earlier_steps :]
        groups = sum(row["groups_sampled"] for row in recent)
        return not self.has_had_signal and len(recent) >= _PATIENT_STEPS and groups >= _PATIENT_GROUPS
