"""Several processes of a study on one card. They fill each other's idle time, and pause for what is timed."""

import contextlib
import fcntl
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fp4rl.backends.memory import is_shared

_TIMED_EVERY = 16


class Card:
    """One run's use of it. With a `share` of 1 nothing is locked, and the run is timed as a whole."""

    def __init__(self, share: float, device: torch.device, folder: Path) -> None:
        self.device = device
        self.takes_turns = share < 1
        self._folder = folder
        self._name = "cpu"
        if self.takes_turns and device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(share, device)
            self._name = str(torch.cuda.get_device_properties(device).uuid)
        self.was_shared = self.takes_turns
        self.timed_steps: list[int] = []
        """Those for which the other processes paused."""

    @contextlib.contextmanager
    def turn(self, alone: bool = False) -> Iterator[None]:
        if not self.takes_turns:
            yield
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / f".{self._name}.lock").open("w") as card:
            # Whoever waits for the card holds the gate, so that the others cannot keep it busy for ever.
            with (self._folder / f".{self._name}.gate").open("w") as gate:
                fcntl.flock(gate, fcntl.LOCK_EX)
                fcntl.flock(card, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield

    def steps(self, rows: Iterator[dict[str, Any]], done: int, total: int) -> Iterator[dict[str, Any]]:
        """The timed steps are spread over the run, since its responses grow or shrink."""
        period = min(_TIMED_EVERY, total)
        for step in itertools.count(done + 1):
            is_timed = self.takes_turns and step % period == (period // 2 + 1) % period
            with self.turn(alone=is_timed):
                row = next(rows, None)
            if row is None:
                return
            self.was_shared |= is_shared(self.device)
            if is_timed:
                self.timed_steps.append(step)
            yield row
