"""Which sequences run, and which cache pages they hold. Host-side bookkeeping only.

A prompt's last token counts as the first of each sequence's own inputs. So the prefix before it is shared by
the whole group, and every sampled token comes from a decoding step.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.sampler.sequence import SCRATCH_PAGE, Prefix, SequenceState, pages_for
from fp4rl.sampler.settings import Request, Sampling

Indices = NDArray[np.int64]


def slots_at(page_table: NDArray[np.int32], places: Indices) -> Indices:
    """Cache slots for `places` [count, sequences], counted along each sequence's row of the page table."""
    pages = page_table[np.arange(len(page_table)), places // PAGE_TOKENS].astype(np.int64)
    return pages * PAGE_TOKENS + places % PAGE_TOKENS


class Scheduler:
    """First come, first served. When pages run out, a sequence between turns gives its own back, or else the newest."""

    def __init__(self, max_running: int) -> None:
        self.max_running = max_running
        self.sequences: dict[int, SequenceState] = {}
        """By ticket. Each ticket is in one of `waiting`, `running` and `paused`."""
        self.prefixes: dict[tuple[int, ...], Prefix] = {}
        self.waiting: deque[int] = deque()
        self.running: list[int] = []
        self.paused: set[int] = set()
        self.pages = 1
        """The size of the cache, with the scratch page."""
        self.preemptions = 0
        self._free: list[int] = []
        self._keeping: dict[int, SequenceState] = {}
        """Those that hold pages between two turns, oldest first."""
        self._tabled: list[SequenceState] = []
        """Those that the page table was last built for."""

    def add(self, ticket: int, request: Request, sampling: Sampling, pauses: bool = False) -> None:
        prefix = self.prefixes.setdefault(request.prompt_ids, Prefix(request.prompt_ids[:-1], salt=ticket))
        prefix.requests += 1
        self.sequences[ticket] = SequenceState(request, sampling, prefix, pauses)
        self.waiting.append(ticket)

    def running_sequences(self) -> list[SequenceState]:
        return [self.sequences[ticket] for ticket in self.running]

    @property
    def most_pages(self) -> int:
        """Enough that no sequence ever waits for a page."""
        sequences = self.sequences.values()
        holders = self.max_running + sum(1 for sequence in sequences if sequence.pauses)
        shared = (pages_for(len(prefix.tokens)) for prefix in self.prefixes.values())
        own = (len(sequence.pages) - sequence.prefix_pages for sequence in sequences)
        return 1 + sum(heapq.nlargest(holders, shared)) + sum(heapq.nlargest(holders, own))

    def give_pages(self, pages: int) -> None:
        """The cache has grown to this many."""
        # Pages are taken from the end of the list, so the new ones come last, and the lowest of them first.
        self._free[:0] = reversed(range(self.pages, pages))
        self.pages = pages

    def admit(self) -> list[int]:
        """Start as many waiting sequences as fit. Their prefixes and earlier tokens still need a prefill."""
        already_running = len(self.running)
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.sequences[self.waiting[0]]
            pages = sequence.prefix_pages + pages_for(sequence.generated + 1)
            if self._can_hold(sequence, pages):
                self._hold(sequence, pages)
                ticket = self.waiting.popleft()
                self._keeping.pop(ticket, None)
                self.running.append(ticket)
            elif self._keeping and not self.running:
                self._evict()
            else:
                break
        return self.running[already_running:]

    def _can_hold(self, sequence: SequenceState, pages: int) -> bool:
        missing = pages - sequence.held_pages
        if not sequence.held_pages and sequence.prefix.readers:
            missing -= sequence.prefix_pages
        # Two spare pages for each running sequence, or the newcomer would be preempted at once.
        spare = 2 * len(self.running) if self.preemptions else 0
        return missing + spare <= len(self._free)

    def _hold(self, sequence: SequenceState, pages: int) -> None:
        if not sequence.held_pages:
            prefix = sequence.prefix
            if not prefix.readers:
                prefix.pages = self._take(sequence.prefix_pages)
            prefix.readers += 1
            sequence.pages[: sequence.prefix_pages] = prefix.pages
            sequence.held_pages = sequence.prefix_pages
        if pages > sequence.held_pages:
            sequence.pages[sequence.held_pages : pages] = self._take(pages - sequence.held_pages)
            sequence.held_pages = pages

    def reserve(self, tokens: int) -> list[SequenceState]:
        """Make room for `tokens` more, at most a page's worth, in each sequence. Returns those that run."""
        while True:
            running = self.running_sequences()
            short = [
                sequence
                for sequence in running
                if (sequence.held_pages - sequence.prefix_pages) * PAGE_TOKENS < sequence.generated + tokens
            ]
            if len(short) <= len(self._free):
                break
            if self._keeping:
                self._evict()
            else:
                self.preemptions += 1
                self._preempt_newest()
        for sequence in short:
            sequence.pages[sequence.held_pages] = self._free.pop()
            sequence.held_pages += 1
        return running

    def reserve_if_free(self, tokens: int) -> None:
        """Make room for up to `tokens` more in each running sequence, without preempting any."""
        running = self.running_sequences()
        # Half stay free, or the next burst would preempt a sequence for pages that others only might use.
        share = len(self._free) // (2 * len(running))
        for sequence in running:
            wanted = sequence.prefix_pages + pages_for(min(sequence.generated + tokens, sequence.limit))
            self._hold(sequence, min(wanted, sequence.held_pages + share))

    @property
    def page_table(self) -> NDArray[np.int32]:
        """A row for each running sequence."""
        running = self.running_sequences()
        if running != self._tabled:
            width = max(len(sequence.pages) for sequence in running)
            self._table = np.full((len(running), width), SCRATCH_PAGE, np.int32)
            for row, sequence in zip(self._table, running, strict=True):
                row[: sequence.held_pages] = sequence.pages[: sequence.held_pages]
                # Its pages become a view of its row, so the table stays current.
                sequence.pages = row[: len(sequence.pages)]
            self._tabled = running
        return self._table[:, : max(sequence.held_pages for sequence in running)]

    def pause(self, ticket: int) -> None:
        """It keeps its pages until another sequence needs them."""
        self.running.remove(ticket)
        self.paused.add(ticket)
        sequence = self.sequences[ticket]
        sequence.cached_inputs = sequence.generated
        self._keeping[ticket] = sequence

    def resume(self, ticket: int, inserted: Sequence[int]) -> None:
        self.paused.remove(ticket)
        self.sequences[ticket].insert(inserted)
        self.waiting.appendleft(ticket)
        # Its pages are no longer a view of the table.
        self._tabled = []

    def start_over(self) -> None:
        """Forget everything that was computed."""
        self._free_all_pages()
        for sequence in self.sequences.values():
            sequence.start_over()
            sequence.prefix.routes = None

    def forget_cache(self) -> None:
        """The cache is gone. Sequences keep their tokens, and wait for give_pages()."""
        self._free_all_pages()
        self._free = []
        self.pages = 1

    def retire(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            sequence = self.sequences.pop(ticket)
            if ticket in self.paused:
                self.paused.remove(ticket)
            elif sequence.held_pages and ticket not in self._keeping:
                self.running.remove(ticket)
            else:
                self.waiting.remove(ticket)
            self._keeping.pop(ticket, None)
            if sequence.held_pages:
                self._free_pages(sequence)
            sequence.prefix.requests -= 1
            if not sequence.prefix.requests:
                del self.prefixes[sequence.request.prompt_ids]

    def _preempt_newest(self) -> None:
        """It keeps its tokens, and goes back to the head of the queue."""
        ticket = self.running.pop()
        self.waiting.appendleft(ticket)
        self._free_pages(self.sequences[ticket])

    def _evict(self) -> None:
        """Takes the pages of the sequence that paused last."""
        self.preemptions += 1
        _, sequence = self._keeping.popitem()
        self._free_pages(sequence)

    def _free_all_pages(self) -> None:
        while self.running:
            self._preempt_newest()
        while self._keeping:
            _, sequence = self._keeping.popitem()
            self._free_pages(sequence)

    def _free_pages(self, sequence: SequenceState) -> None:
        self._free += sequence.pages[sequence.prefix_pages : sequence.held_pages].tolist()
        sequence.held_pages = 0
        sequence.cached_inputs = 0
        prefix = sequence.prefix
        prefix.readers -= 1
        if not prefix.readers:
            self._free += prefix.pages
            prefix.is_filled = False

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]
