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
from fp4rl.backends.cache import SCRATCH_PAGE, PageUse, pages_for
from fp4rl.sampler.sequence import Prefix, SequenceState
from fp4rl.sampler.settings import Request, Sampling

Indices = NDArray[np.int64]


def slots_at(page_table: NDArray[np.int32], places: Indices) -> Indices:
    """Each pool's cache slots for `places` [count, sequences], counted along a sequence's row of the page tables."""
    pages = page_table[:, np.arange(page_table.shape[1]), places // PAGE_TOKENS].astype(np.int64)
    return pages * PAGE_TOKENS + places % PAGE_TOKENS


class Scheduler:
    """First come, first served. When pages run out, a sequence between turns gives its own back, or else the newest."""

    def __init__(self, max_running: int, uses: Sequence[PageUse]) -> None:
        """`uses` are those of the cache's pools."""
        self.max_running = max_running
        self.uses = uses
        self.sequences: dict[int, SequenceState] = {}
        """By ticket. Each ticket is in one of `waiting`, `running` and `paused`."""
        self.prefixes: dict[tuple[int, ...], Prefix] = {}
        self.waiting: deque[int] = deque()
        self.running: list[int] = []
        self.paused: set[int] = set()
        self.pages = [1] * len(uses)
        """The size of each pool, with the scratch page."""
        self.preemptions = 0
        self._free: list[list[int]] = [[] for _ in uses]
        self._keeping: dict[int, SequenceState] = {}
        """Those that hold pages between two turns, oldest first."""
        self._tabled: list[SequenceState] = []
        """Those that the page table was last built for."""

    def add(self, ticket: int, request: Request, sampling: Sampling, pauses: bool = False) -> None:
        prefix = self.prefixes.setdefault(request.prompt_ids, Prefix(request.prompt_ids[:-1], salt=ticket))
        prefix.requests += 1
        self.sequences[ticket] = SequenceState(request, sampling, prefix, pauses, len(self.uses))
        self.waiting.append(ticket)

    def running_sequences(self) -> list[SequenceState]:
        return [self.sequences[ticket] for ticket in self.running]

    def most_pages(self, pool: int) -> int:
        """Enough that no sequence ever waits for a page."""
        use = self.uses[pool]
        sequences = self.sequences.values()
        holders = self.max_running + sum(1 for sequence in sequences if sequence.pauses)
        shared = (use.held(pages_for(len(prefix.tokens))) for prefix in self.prefixes.values())
        own = (use.held(sequence.pages.shape[1] - sequence.prefix_pages) for sequence in sequences)
        return 1 + sum(heapq.nlargest(holders, shared)) + sum(heapq.nlargest(holders, own))

    def give_pages(self, pages: int, pool: int) -> None:
        """The pool has grown to this many."""
        # Pages are taken from the end of the list, so the new ones come last, and the lowest of them first.
        self._free[pool][:0] = reversed(range(self.pages[pool], pages))
        self.pages[pool] = pages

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

    def _missing(self, sequence: SequenceState, pages: int, use: PageUse) -> int:
        """How many free pages it takes to fill so many entries of the sequence's row."""
        missing = use.held(pages - sequence.prefix_pages) - use.held(sequence.own_pages)
        return missing if sequence.prefix.readers else missing + use.held(sequence.prefix_pages)

    def _can_hold(self, sequence: SequenceState, pages: int) -> bool:
        # Two spare pages for each running sequence, or the newcomer would be preempted at once.
        spare = 2 * len(self.running) if self.preemptions else 0
        return all(
            self._missing(sequence, pages, use) + (0 if use.holds_states else spare) <= len(free)
            for use, free in zip(self.uses, self._free, strict=True)
        )

    def _hold(self, sequence: SequenceState, pages: int) -> None:
        if not sequence.held_pages:
            prefix = sequence.prefix
            count = sequence.prefix_pages
            if not prefix.readers:
                pools = zip(self.uses, self._free, strict=True)
                prefix.pages = [[free.pop() for _ in range(use.held(count))] for use, free in pools]
            prefix.readers += 1
            for row, shared in zip(sequence.pages, prefix.pages, strict=True):
                # Those of a ring repeat.
                row[:count] = np.resize(shared, count)
            sequence.held_pages = count
        while sequence.held_pages < pages:
            self._add_page(sequence)

    def _add_page(self, sequence: SequenceState) -> None:
        entry = sequence.held_pages
        for pool, use in enumerate(self.uses):
            if use.ring is not None and sequence.own_pages >= use.ring:
                sequence.pages[pool, entry] = sequence.pages[pool, entry - use.ring]
            else:
                sequence.pages[pool, entry] = self._free[pool].pop()
        sequence.held_pages += 1

    def _has_a_page_for_each(self, sequences: Sequence[SequenceState]) -> bool:
        for use, free in zip(self.uses, self._free, strict=True):
            if len(sequences) > len(free):
                needy = (use.ring is None or sequence.own_pages < use.ring for sequence in sequences)
                if sum(needy) > len(free):
                    return False
        return True

    def reserve(self, tokens: int) -> list[SequenceState]:
        """Make room for `tokens` more, at most a page's worth, in each sequence. Returns those that run."""
        while True:
            running = self.running_sequences()
            short = [
                sequence
                for sequence in running
                if (sequence.held_pages - sequence.prefix_pages) * PAGE_TOKENS < sequence.generated + tokens
            ]
            if self._has_a_page_for_each(short):
                break
            if self._keeping:
                self._evict()
            else:
                self.preemptions += 1
                self._preempt_newest()
        for sequence in short:
            self._add_page(sequence)
        return running

    def reserve_if_free(self, tokens: int) -> None:
        """Make room for up to `tokens` more in each running sequence, without preempting any."""
        running = self.running_sequences()
        # Half stay free, or the next burst would preempt a sequence for pages that others only might use.
        shares = [
            (use, len(free) // (2 * len(running))) for use, free in zip(self.uses, self._free, strict=True)
        ]
        for sequence in running:
            wanted = sequence.prefix_pages + pages_for(min(sequence.generated + tokens, sequence.limit))
            for use, share in shares:
                if self._missing(sequence, wanted, use) > share:
                    wanted = sequence.held_pages + share
            self._hold(sequence, wanted)

    @property
    def page_table(self) -> NDArray[np.int32]:
        """[pools, running sequences, pages]."""
        running = self.running_sequences()
        if running != self._tabled:
            width = max(sequence.pages.shape[1] for sequence in running)
            self._table = np.full((len(self.uses), len(running), width), SCRATCH_PAGE, np.int32)
            for row, sequence in enumerate(running):
                self._table[:, row, : sequence.held_pages] = sequence.pages[:, : sequence.held_pages]
                # Its pages become a view of its rows, so the table stays current.
                sequence.pages = self._table[:, row, : sequence.pages.shape[1]]
            self._tabled = running
        return self._table[:, :, : max(sequence.held_pages for sequence in running)]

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
        self._free = [[] for _ in self.uses]
        self.pages = [1] * len(self.uses)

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
        prefix = sequence.prefix
        prefix.readers -= 1
        for pool, (use, free) in enumerate(zip(self.uses, self._free, strict=True)):
            free += sequence.pages[pool, sequence.prefix_pages :][: use.held(sequence.own_pages)].tolist()
            if not prefix.readers:
                free += prefix.pages[pool]
        sequence.held_pages = 0
        sequence.cached_inputs = 0
        if not prefix.readers:
            prefix.is_filled = False
