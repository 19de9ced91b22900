"""The cache of a Gated DeltaNet layer, and how a pass's rows meet it.

The recurrence advances by chunks of CHUNK tokens, counted from position 0. A sequence's page holds the state at the
start of a chunk, and the tokens since. Decoding computes that chunk again with each new token, just as the full pass
computes it, which gives both the same bits. So a state is written once in CHUNK tokens, and only when none of those
can be taken back. Undoing a wrong draft takes no work: the next pass writes over it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends.cache import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    AddressTable,
    DecodeBatch,
    PagedCache,
    PageUse,
    bytes_per_page,
    grown,
)
from fp4rl.backends.layout import PackedLayout, Segment, repeated, runs, to_device
from fp4rl.backends.records import DeltaHeads

CHUNK = 16
RECENT = 32
"""A page holds so many of the latest tokens, each at its position modulo that."""
MOST_UNSETTLED = RECENT - CHUNK
"""How many tokens may follow the last one that is certain to stay."""
MOST_TAPS = 4
HEADER_WORDS = 32
"""Before a page's state. The first is the position that the state has reached, and the rest keep it aligned."""
NO_SOURCE = -1
MANY_RUNS = 32
"""From so many sequences on, decoding gives each program a whole head. From timings on an H200."""


def recent_width(heads: DeltaHeads) -> int:
    """A recent token is its input, its key and value after the convolution, and its gates, padded to 16 bytes."""
    used = 2 * heads.channels - heads.key_heads * heads.key_dim + 2 * heads.value_heads
    return used + -used % 8


class StateCache:
    """One layer's. `layer` is its row of the address table."""

    use = PageUse(ring=1, holds_states=True)

    states: Tensor
    """int32 [pages, HEADER_WORDS + the FP32 states of all heads], whose order is the backend's own."""
    recent: Tensor
    """BF16 [pages, RECENT, recent_width()]."""

    def __init__(self, heads: DeltaHeads, table: AddressTable, layer: int) -> None:
        self.heads = heads
        self.table = table
        self.layer = layer
        self._words = HEADER_WORDS + heads.outputs * heads.key_dim
        self.release()

    @property
    def page_bytes(self) -> int:
        return bytes_per_page(self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.states, self.recent

    def grow(self, pages: int) -> None:
        self.states = grown(self.states, pages)
        self.recent = grown(self.recent, pages)

    def release(self) -> None:
        empty = self.table.addresses.new_empty
        self.states = empty(0, self._words, dtype=torch.int32)
        self.recent = empty(0, RECENT, recent_width(self.heads), dtype=torch.bfloat16)


def single_state_cache(heads: DeltaHeads, pages: int, device: torch.device) -> StateCache:
    """With its memory and an address table of its own."""
    table = AddressTable(1, device)
    cache = StateCache(heads, table, 0)
    PagedCache([cache], table).grow(pages)
    return cache


class StateRuns(NamedTuple):
    """Runs of rows that each go on from a page, or start afresh if they are at position 0."""

    table: Tensor
    """int32 [runs, 5]: the first row, the count of rows, the first position, the page, and `settled`.

    The page's state may advance up to that position. If it is 0, nothing is written to the page.
    """
    longest: int


class StatePlan(NamedTuple):
    """What all DeltaNet layers of one pass do."""

    sources: Tensor
    """int32 [rows, MOST_TAPS - 1]: where the convolution finds the tokens 1, 2 and 3 places before a row's.

    Each is another row, or NO_SOURCE, or -2 - (page * RECENT + place) for one of a page's recent tokens.
    """
    stages: tuple[StateRuns, ...]
    """A later one may go on from the pages that an earlier one writes."""


def packed_sources(layout: PackedLayout) -> Tensor:
    """On the host."""
    segments = torch.tensor(layout.segments).view(-1, 5)
    start, _, prefix_start, prefix_length, _ = repeated(segments, segments[:, 1]).T[:, :, None]
    positions = runs([(segment.prefix_length, segment.length) for segment in layout.segments])
    earlier = positions[:, None] - torch.arange(1, MOST_TAPS)
    rows = torch.where(earlier < prefix_length, prefix_start + earlier, start + earlier - prefix_length)
    return rows.masked_fill(earlier < 0, NO_SOURCE).int()


def _packed_runs(segments: list[Segment], pages: list[int], writes: bool, device: torch.device) -> StateRuns:
    table = [
        (segment.start, segment.length, segment.prefix_length, page, segment.length if writes else 0)
        for segment, page in zip(segments, pages, strict=True)
    ]
    longest = max(segment.length for segment in segments)
    return StateRuns(to_device(torch.tensor(table, dtype=torch.int32), device), longest)


def family_plan(layout: PackedLayout) -> StatePlan:
    """For a pass without a cache. Each prefix leaves a page in family_cache(), from which its continuations go on."""
    stages = []
    if layout.prefixes:
        stages.append(_packed_runs(layout.prefixes, list(range(len(layout.prefixes))), True, layout.device))
    if layout.continuations:
        pages = [max(parent, 0) for parent in layout.parents()]
        stages.append(_packed_runs(layout.continuations, pages, False, layout.device))
    return StatePlan(to_device(packed_sources(layout), layout.device), tuple(stages))


def family_cache(layout: PackedLayout, heads: DeltaHeads) -> StateCache:
    return single_state_cache(heads, max(len(layout.prefixes), 1), layout.device)


def prefill_plan(layout: PackedLayout, slots: Tensor) -> StatePlan:
    """Each segment is a whole text, and is left on the page of its last token's slot."""
    assert not any(segment.prefix_length for segment in layout.segments)
    stage = _packed_runs(layout.segments, [0] * len(layout.segments), True, layout.device)
    table = stage.table
    table[:, 3] = slots[table[:, 0] + table[:, 1] - 1] // PAGE_TOKENS
    return StatePlan(to_device(packed_sources(layout), layout.device), (stage,))


def decoding_plan(batch: DecodeBatch, slots: Tensor, settled_limits: Tensor | None) -> StatePlan:
    """Made on the device, so that a CUDA graph can replay it. Rows on the scratch page end their runs.

    Without `settled_limits`, all rows are certain to stay. With them, only a run's first is, if it lies below
    its limit.
    """
    positions = batch.positions
    rows = torch.arange(len(positions), device=positions.device)
    pages = slots // PAGE_TOKENS
    is_real = pages != SCRATCH_PAGE
    if batch.runs is None:
        firsts, lengths, offsets = rows, is_real.long(), torch.zeros_like(rows)
    else:
        starts = batch.runs.starts
        firsts = starts[:-1].clamp(max=len(rows) - 1)
        lengths = F.pad(is_real.cumsum(0), (1, 0))[starts].diff()
        offsets = rows - starts[torch.searchsorted(starts, rows, right=True) - 1]
    first_positions = positions[firsts]
    if settled_limits is None:
        settled = first_positions + lengths
    else:
        settled = torch.minimum(first_positions + 1, settled_limits)
    table = torch.stack([firsts, lengths, first_positions, pages[firsts], settled], 1).int()
    lags = torch.arange(1, MOST_TAPS, device=rows.device)
    earlier = positions[:, None] - lags
    cached = -2 - (pages[:, None] * RECENT + earlier % RECENT)
    sources = torch.where(lags <= offsets[:, None], rows[:, None] - lags, cached)
    return StatePlan(
        sources.masked_fill(earlier < 0, NO_SOURCE).int(), (StateRuns(table, batch.longest_run),)
    )
