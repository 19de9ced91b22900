"""The order of a run's prompts, when its sources have weights or solved prompts sit out."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from fp4rl.tasks.data.order import DataOrder

# A model can forget, so a solved prompt still comes at least once in so many passes.
_LONGEST_CYCLE = 8


class DataMix:
    """Draws from the prompts of all sources, which are numbered in turn.

    Without `weights` the sources are one pool, in DataOrder's order. With them, each has passes of its own, and the
    next prompt comes from the one that is furthest behind its share.
    """

    def __init__(
        self, sizes: Sequence[int], seed: int, weights: Sequence[float] = (), position: int = 0
    ) -> None:
        """`position` is where one pool goes on."""
        if weights:
            # The seeds differ, so that sources of one size are not shuffled alike.
            self._orders = [DataOrder(size, seed + (index << 64)) for index, size in enumerate(sizes)]
        else:
            self._orders = [DataOrder(sum(sizes), seed, position)]
        self._weights = list(weights or [1.0])
        self._starts = [0, *itertools.accumulate(sizes)]
        self._taken = [0] * len(self._orders)
        self._cycles: dict[int, int] = {}
        """For each solved prompt, in how many passes it comes once."""
        self._rests: dict[int, int] = {}
        """How many passes each has yet to sit out."""
        self.skipped = 0
        """How often a prompt has sat out. A caller may reset it."""

    @property
    def position(self) -> int:
        return sum(order.position for order in self._orders)

    def take(self, count: int) -> list[int]:
        return [self._next() for _ in range(count)]

    def _next(self) -> int:
        source = min(range(len(self._orders)), key=lambda at: (self._taken[at] + 0.5) / self._weights[at])
        self._taken[source] += 1
        while True:
            index = self._starts[source] + self._orders[source].take(1)[0]
            if not self._rests.get(index):
                return index
            self._rests[index] -= 1
            self.skipped += 1

    def observe(self, index: int, is_solved: bool) -> None:
        """A prompt that is solved again and again sits out 1, 3 and then 7 passes."""
        if is_solved:
            self._cycles[index] = min(2 * self._cycles.get(index, 1), _LONGEST_CYCLE)
            self._rests[index] = self._cycles[index] - 1
        else:
            self._cycles.pop(index, None)
            self._rests.pop(index, None)

    def state(self) -> dict[str, Any]:
        """A copy, as JSON."""
        return {
            "positions": [order.position for order in self._orders],
            "taken": list(self._taken),
            "solved": list(self._cycles),
            "cycles": list(self._cycles.values()),
            "rests": [self._rests[index] for index in self._cycles],
        }

    def restore(self, state: Mapping[str, Any], with_solved: bool = True) -> None:
        """From a mix with the same sizes and weights."""
        for order, position in zip(self._orders, state["positions"], strict=True):
            order.position = position
        self._taken = list(state["taken"])
        if with_solved:
            self._cycles = dict(zip(state["solved"], state["cycles"], strict=True))
            self._rests = dict(zip(state["solved"], state["rests"], strict=True))
