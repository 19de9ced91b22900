"""Where each sequence lies in a packed batch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")


class Segment(NamedTuple):
    """A run of rows that attends to its prefix's rows and then, causally, to its own."""

    start: int
    length: int
    prefix_start: int
    prefix_length: int
    readers_end: int
    """Rows from `start` up to this one read the segment's keys."""


class PackedLayout:
    """Each family is a prefix, stored once, followed by the continuations that share it."""

    def __init__(
        self, families: Sequence[tuple[int, Sequence[int]]], device: torch.device, padding: int = 0
    ) -> None:
        """`families` holds (prefix length, continuation lengths). Nobody reads the results of `padding` rows."""
        self.device, self.padding = device, padding
        self.prefixes: list[Segment] = []
        self.continuations: list[Segment] = []
        row = 0
        for prefix_length, lengths in [*families, (padding, [])]:
            prefix_start = row
            row += prefix_length
            if prefix_length:
                self.prefixes.append(
                    Segment(prefix_start, prefix_length, prefix_start, 0, row + sum(lengths))
                )
            for length in filter(None, lengths):
                self.continuations.append(Segment(row, length, prefix_start, prefix_length, row + length))
                row += length
        self.rows = row
        self.segments = sorted(self.prefixes + self.continuations)
        self.positions = to_device(runs([(s.prefix_length, s.length) for s in self.segments]), device)
        self._derived: dict[Hashable, Any] = {}

    def parents(self) -> list[int]:
        """For each continuation, the index of its prefix, or -1 if it has none."""
        indices = {prefix.start: index for index, prefix in enumerate(self.prefixes)}
        return [indices[own.prefix_start] if own.prefix_length else -1 for own in self.continuations]

    def derived(self, build: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """build(layout, *arguments), computed once for all the layers that ask."""
        key = (build, arguments)
        if key not in self._derived:
            self._derived[key] = build(self, *arguments)
        return self._derived[key]


def repeated(rows: Tensor, counts: Tensor) -> Tensor:
    """repeat_interleave on the host. torch's own wakes all its threads, which can take milliseconds."""
    ends = counts.cumsum(0)
    total = int(counts.sum())
    # Each result comes from the row whose index is the number of runs that have ended before it.
    owners = ends.bincount(minlength=total).cumsum(0)[:total]
    return rows.index_select(0, owners)


def runs(spans: Sequence[tuple[int, int]]) -> Tensor:
    """The concatenation of range(first, first + length) for each (first, length), as int64."""
    firsts, lengths = torch.tensor(spans, dtype=torch.int64).view(-1, 2).unbind(1)
    shifts = firsts - (lengths.cumsum(0) - lengths)
    return torch.arange(int(lengths.sum())) + repeated(shifts, lengths)


def to_device(host: Tensor, device: torch.device) -> Tensor:
    """Upload without making the host wait for work that is already queued."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
