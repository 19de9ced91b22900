"""Which responses run, and which cache pages they hold. Host-side bookkeeping only.

A prompt's last token counts as the first of each response's own inputs. So the prefix before it is shared by
the whole group, and every sampled token comes from a decoding step.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.sampler.settings import Request

Indices = NDArray[np.int64]

SCRATCH_PAGE = 0
"""Takes the writes of rows that only pad a batch."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass
class Prefix:
    tokens: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    readers: int = 0
    is_filled: bool = False
    routes: NDArray[np.int16] | None = None


class Scheduler:
    """First come, first served. When pages run out, the newest response gives its own back and waits."""

    def __init__(self, requests: Sequence[Request], max_new_tokens: int, max_running: int) -> None:
        by_prompt = {prompt: Prefix(prompt[:-1]) for prompt, _ in requests}
        self.prefixes = [by_prompt[prompt] for prompt, _ in requests]
        self.prefix_lengths = np.array([len(prefix.tokens) for prefix in self.prefixes], dtype=np.int64)
        self.prefix_pages = -(-self.prefix_lengths // PAGE_TOKENS)
        self.max_running = max_running
        self.generated = np.zeros(len(requests), dtype=np.int64)
        self.held = np.zeros(len(requests), dtype=np.int64)
        """Filled entries of each row of the page table, the prefix's included."""
        own_pages = pages_for(max_new_tokens)
        self.least_pages = 1 + int(self.prefix_pages.max()) + own_pages
        """Enough for the longest response alone."""
        largest = sorted((pages_for(len(prefix.tokens)) for prefix in by_prompt.values()), reverse=True)
        self.most_pages = 1 + sum(largest[:max_running]) + min(len(requests), max_running) * own_pages
        """Enough that no response ever waits for a page."""
        self.page_table = np.full((len(requests), self.least_pages - 1), SCRATCH_PAGE, dtype=np.int32)
        self.waiting = deque(range(len(requests)))
        self.running: list[int] = []
        self.free: list[int] = []
        self.preemptions = 0

    def give_pages(self, pages: int) -> None:
        self.free = list(range(pages - 1, SCRATCH_PAGE, -1))

    def admit(self) -> list[int]:
        """Start as many waiting responses as fit. Their prefixes and earlier tokens still need a prefill."""
        admitted = []
        while self.waiting and len(self.running) < self.max_running:
            index = self.waiting[0]
            prefix = self.prefixes[index]
            new_prefix_pages = 0 if prefix.readers else int(self.prefix_pages[index])
            own_pages = pages_for(int(self.generated[index]) + 1)
            # Two spare pages for each running response, or the newcomer would be preempted at once.
            spare = 2 * len(self.running) if self.preemptions else 0
            if new_prefix_pages + own_pages + spare > len(self.free):
                break
            if not prefix.readers:
                prefix.pages = self._take(new_prefix_pages)
            prefix.readers += 1
            pages = prefix.pages + self._take(own_pages)
            self.page_table[index, : len(pages)], self.held[index] = pages, len(pages)
            self.running.append(self.waiting.popleft())
            admitted.append(index)
        return admitted

    def reserve(self, steps: int) -> Indices:
        """Make room for `steps` more tokens, at most a page's worth, in each response. Returns those that run."""
        while True:
            running = np.array(self.running, dtype=np.int64)
            room = (self.held[running] - self.prefix_pages[running]) * PAGE_TOKENS - self.generated[running]
            short = running[room < steps]
            if len(short) <= len(self.free):
                break
            self.preemptions += 1
            self.waiting.appendleft(self.running[-1])
            self.retire([self.running[-1]])
        self.page_table[short, self.held[short]] = self._take(len(short))
        self.held[short] += 1
        return running

    def retire(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.free += self.page_table[index, self.prefix_pages[index] : self.held[index]].tolist()
            prefix = self.prefixes[index]
            prefix.readers -= 1
            if not prefix.readers:
                self.free += prefix.pages
                prefix.is_filled = False
        leaving = set(indices)
        self.running = [index for index in self.running if index not in leaving]

    def slots(self, indices: Indices | int, places: Indices) -> Indices:
        """Cache slots for places counted along the page table's rows."""
        pages = self.page_table[indices, places // PAGE_TOKENS].astype(np.int64)
        return pages * PAGE_TOKENS + places % PAGE_TOKENS

    def own_slots(self, indices: Indices | int, inputs: Indices) -> Indices:
        """Cache slots of responses' own inputs, by their number."""
        return self.slots(indices, self.prefix_pages[indices] * PAGE_TOKENS + inputs)

    def _take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]
