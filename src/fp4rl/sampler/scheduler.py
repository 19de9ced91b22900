"""Which responses run, and which cache pages they hold. Host-side bookkeeping only.

A prompt's last token counts as the first of each response's own inputs. So the prefix before it is shared by
the whole group, and every sampled token comes from a decoding step.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.sampler.sequence import SCRATCH_PAGE, Draft, Prefix, pages_for
from fp4rl.sampler.settings import Request, Sampling

Indices = NDArray[np.int64]


def slots_at(page_table: NDArray[np.int32], places: Indices) -> Indices:
    """Cache slots for `places` [count, responses], counted along each response's row of the page table."""
    pages = page_table[np.arange(len(page_table)), places // PAGE_TOKENS].astype(np.int64)
    return pages * PAGE_TOKENS + places % PAGE_TOKENS


class Scheduler:
    """First come, first served. When pages run out, a response between turns gives its own back, or else the newest."""

    def __init__(
        self, requests: Sequence[Request] = (), max_new_tokens: int = 1, max_running: int = 256
    ) -> None:
        self.max_running = max_running
        self.drafts: dict[int, Draft] = {}
        self.prefixes: dict[tuple[int, ...], Prefix] = {}
        self.waiting: deque[int] = deque()
        self.running: list[int] = []
        self.paused: set[int] = set()
        self._keeping: dict[int, Draft] = {}
        """Those that hold pages between two turns, oldest first."""
        self.free: list[int] = []
        self.pages, self.preemptions = 1, 0
        self._tabled: list[Draft] = []
        for ticket, request in enumerate(requests):
            self.add(ticket, request, Sampling(max_new_tokens))

    def add(self, ticket: int, request: Request, sampling: Sampling, pauses: bool = False) -> None:
        prefix = self.prefixes.setdefault(request.prompt_ids, Prefix(request.prompt_ids[:-1]))
        prefix.requests += 1
        self.drafts[ticket] = Draft(request, sampling, prefix, pauses)
        self.waiting.append(ticket)

    @property
    def most_pages(self) -> int:
        """Enough that no response ever waits for a page."""
        shared = (pages_for(len(prefix.tokens)) for prefix in self.prefixes.values())
        own = (len(draft.pages) - draft.prefix_pages for draft in self.drafts.values())
        holders = self.max_running + sum(draft.pauses for draft in self.drafts.values())
        return 1 + sum(sum(heapq.nlargest(holders, sizes)) for sizes in (shared, own))

    def give_pages(self, pages: int) -> None:
        """The cache has grown to this many."""
        self.free[:0], self.pages = range(pages - 1, self.pages - 1, -1), pages

    def admit(self) -> list[int]:
        """Start as many waiting responses as fit. Their prefixes and earlier tokens still need a prefill."""
        started = len(self.running)
        while self.waiting and len(self.running) < self.max_running:
            draft = self.drafts[self.waiting[0]]
            prefix, pages = draft.prefix, draft.prefix_pages + pages_for(draft.generated + 1)
            # Two spare pages for each running response, or the newcomer would be preempted at once.
            spare = 2 * len(self.running) if self.preemptions else 0
            present = draft.held or (draft.prefix_pages if prefix.readers else 0)
            if pages - present + spare > len(self.free):
                if self.running or not self._evict():
                    break
                continue
            if not draft.held:
                if not prefix.readers:
                    prefix.pages = self._take(draft.prefix_pages)
                prefix.readers += 1
                draft.held, draft.pages[: draft.prefix_pages] = draft.prefix_pages, prefix.pages
            draft.pages[draft.held : pages] = self._take(pages - draft.held)
            draft.held = max(pages, draft.held)
            self._keeping.pop(self.waiting[0], None)
            self.running.append(self.waiting.popleft())
        return self.running[started:]

    def reserve(self, steps: int) -> list[Draft]:
        """Make room for `steps` more tokens, at most a page's worth, in each response. Returns those that run."""
        while True:
            running = [self.drafts[ticket] for ticket in self.running]
            short = [d for d in running if (d.held - d.prefix_pages) * PAGE_TOKENS < d.generated + steps]
            if len(short) <= len(self.free):
                break
            if not self._evict():
                self.preemptions += 1
                self.preempt(1)
        for draft in short:
            draft.pages[draft.held] = self.free.pop()
            draft.held += 1
        return running

    @property
    def page_table(self) -> NDArray[np.int32]:
        """A row for each running response."""
        running = [self.drafts[ticket] for ticket in self.running]
        if running != self._tabled:
            self._table = np.full((len(running), max(len(d.pages) for d in running)), SCRATCH_PAGE, np.int32)
            # Each response's pages become a view of its row, so the table stays current.
            for row, draft in zip(self._table, running, strict=True):
                row[: draft.held], draft.pages = draft.pages[: draft.held], row[: len(draft.pages)]
            self._tabled = running
        return self._table[:, : max(draft.held for draft in running)]

    def preempt(self, count: int) -> None:
        """The newest responses keep their tokens, and go back to the head of the queue."""
        for _ in range(count):
            self.waiting.appendleft(self.running.pop())
            self._free_pages(self.drafts[self.waiting[0]])

    def pause(self, ticket: int) -> None:
        """It keeps its pages until another response needs them."""
        self.running.remove(ticket)
        self.paused.add(ticket)
        draft = self._keeping[ticket] = self.drafts[ticket]
        draft.reusable = draft.generated

    def resume(self, ticket: int, inserted: Sequence[int]) -> None:
        self.paused.remove(ticket)
        self.drafts[ticket].insert(inserted)
        self.waiting.appendleft(ticket)
        self._tabled = []

    def _evict(self) -> bool:
        if not self._keeping:
            return False
        self.preemptions += 1
        self._free_pages(self._keeping.popitem()[1])
        return True

    def free_all_pages(self) -> None:
        self.preempt(len(self.running))
        while self._keeping:
            self._free_pages(self._keeping.popitem()[1])

    def start_over(self) -> None:
        """Forget everything that was computed."""
        self.free_all_pages()
        for draft in self.drafts.values():
            draft.start_over()
            draft.prefix.routes = None

    def retire(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            draft = self.drafts.pop(ticket)
            is_running = self._keeping.pop(ticket, None) is None and draft.held
            (self.running if is_running else self.paused if ticket in self.paused else self.waiting).remove(
                ticket
            )
            if draft.held:
                self._free_pages(draft)
            draft.prefix.requests -= 1
            if not draft.prefix.requests:
                del self.prefixes[draft.request.prompt_ids]

    def _free_pages(self, draft: Draft) -> None:
        self.free += draft.pages[draft.prefix_pages : draft.held].tolist()
        draft.held, draft.reusable, prefix = 0, 0, draft.prefix
        prefix.readers -= 1
        if not prefix.readers:
            self.free += prefix.pages
            prefix.is_filled = False

    def _take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]
