"""Which responses run, and which cache pages they hold. Host-side bookkeeping only.

A prompt's last token counts as the first of each response's own inputs. So the prefix before it is shared by
the whole group, and every sampled token comes from a decoding step.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.runs import Response
from fp4rl.sampler.settings import Request, Sampling

Indices = NDArray[np.int64]

SCRATCH_PAGE = 0
"""Takes the writes of rows that only pad a batch."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def slots_at(page_table: NDArray[np.int32], places: Indices) -> Indices:
    """Cache slots for `places` [count, responses], counted along each response's row of the page table."""
    pages = page_table[np.arange(len(page_table)), places // PAGE_TOKENS].astype(np.int64)
    return pages * PAGE_TOKENS + places % PAGE_TOKENS


@dataclass(eq=False)
class Prefix:
    tokens: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    readers: int = 0
    is_filled: bool = False
    routes: NDArray[np.int16] | None = None
    requests: int = 0
    """Those that run, and those that wait."""


class Draft:
    """A response in the making."""

    def __init__(self, request: Request, sampling: Sampling, prefix: Prefix) -> None:
        self.request, self.sampling, self.prefix = request, sampling, prefix
        self.prefix_pages = pages_for(len(prefix.tokens))
        self.pages = np.full(self.prefix_pages + pages_for(sampling.max_new_tokens), SCRATCH_PAGE, np.int32)
        self.held = 0
        """Filled entries of `pages`, the prefix's included."""
        self._stop_ids = frozenset(sampling.stop_ids)
        self.start_over()

    def start_over(self) -> None:
        self.inputs, self.generated, self.finished = [self.request.prompt_ids[-1]], 0, False
        self._bursts: list[dict[str, NDArray[Any]]] = []
        self._columns: list[int] = []

    def extend(self, tokens: list[int], outputs: dict[str, NDArray[Any]], column: int) -> bool:
        """Keeps a burst's tokens up to the first EOS or stop text, and says whether the response has ended."""
        if not self._stop_ids.isdisjoint(tokens):
            tokens, self.finished = tokens[: min(map(tokens.index, self._stop_ids & {*tokens})) + 1], True
        if (stops := self.sampling.stop_texts) and (count := stops.completed_by(self.inputs[1:], tokens)):
            tokens, self.finished = tokens[:count], True
        self.inputs += tokens
        self.generated += len(tokens)
        # Cut out only at the end, because the GPU waits for the host between bursts.
        self._bursts.append(outputs)
        self._columns.append(column)
        return self.finished or self.generated == self.sampling.max_new_tokens

    def since(self, start: int, weight_version: int) -> Response:
        """Without routes. Only the last bursts are read, so that streaming a long response stays cheap."""
        tokens, first, held = np.array(self.inputs[1 + start :], np.int64), len(self._bursts), 0
        while held < len(tokens):
            first -= 1
            held += len(self._bursts[first]["logprobs"])
        last = list(zip(self._bursts[first:], self._columns[first:], strict=True))
        parts: dict[str, Any] = {
            name: np.concatenate([outputs[name][:, at] for outputs, at in last])[-len(tokens) :]
            for name in last[0][0].keys() - {"routes"}
        }
        return Response(
            self.request.prompt_ids, tokens, parts.pop("logprobs"), False, weight_version, **parts
        )

    def response(self, weight_version: int) -> Response:
        parts: dict[str, Any] = {}
        for name in self._bursts[0]:
            own = [outputs[name][:, at] for outputs, at in zip(self._bursts, self._columns, strict=True)]
            parts[name] = np.concatenate(own)[: self.generated]
        if self.prefix.routes is not None:
            parts["routes"] = np.concatenate([self.prefix.routes, parts["routes"]])
        tokens, logprobs = np.array(self.inputs[1:], np.int64), parts.pop("logprobs")
        return Response(self.request.prompt_ids, tokens, logprobs, self.finished, weight_version, **parts)


class Scheduler:
    """First come, first served. When pages run out, the newest response gives its own back and waits."""

    def __init__(
        self, requests: Sequence[Request] = (), max_new_tokens: int = 1, max_running: int = 256
    ) -> None:
        self.max_running = max_running
        self.drafts: dict[int, Draft] = {}
        self.prefixes: dict[tuple[int, ...], Prefix] = {}
        self.waiting: deque[int] = deque()
        self.running: list[int] = []
        self.free: list[int] = []
        self.pages, self.preemptions = 1, 0
        self._tabled: list[Draft] = []
        for ticket, request in enumerate(requests):
            self.add(ticket, request, Sampling(max_new_tokens))

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        prefix = self.prefixes.setdefault(request.prompt_ids, Prefix(request.prompt_ids[:-1]))
        prefix.requests += 1
        self.drafts[ticket] = Draft(request, sampling, prefix)
        self.waiting.append(ticket)

    @property
    def most_pages(self) -> int:
        """Enough that no response ever waits for a page."""
        shared = (pages_for(len(prefix.tokens)) for prefix in self.prefixes.values())
        own = (len(draft.pages) - draft.prefix_pages for draft in self.drafts.values())
        return 1 + sum(sum(heapq.nlargest(self.max_running, sizes)) for sizes in (shared, own))

    def give_pages(self, pages: int) -> None:
        """The cache has grown to this many."""
        self.free[:0], self.pages = range(pages - 1, self.pages - 1, -1), pages

    def admit(self) -> list[int]:
        """Start as many waiting responses as fit. Their prefixes and earlier tokens still need a prefill."""
        started = len(self.running)
        while self.waiting and len(self.running) < self.max_running:
            draft = self.drafts[self.waiting[0]]
            prefix, own_pages = draft.prefix, pages_for(draft.generated + 1)
            # Two spare pages for each running response, or the newcomer would be preempted at once.
            spare = 2 * len(self.running) if self.preemptions else 0
            if (0 if prefix.readers else draft.prefix_pages) + own_pages + spare > len(self.free):
                break
            if not prefix.readers:
                prefix.pages = self._take(draft.prefix_pages)
            prefix.readers += 1
            draft.held = draft.prefix_pages + own_pages
            draft.pages[: draft.held] = prefix.pages + self._take(own_pages)
            self.running.append(self.waiting.popleft())
        return self.running[started:]

    def reserve(self, steps: int) -> list[Draft]:
        """Make room for `steps` more tokens, at most a page's worth, in each response. Returns those that run."""
        while True:
            running = [self.drafts[ticket] for ticket in self.running]
            short = [d for d in running if (d.held - d.prefix_pages) * PAGE_TOKENS < d.generated + steps]
            if len(short) <= len(self.free):
                break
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

    def start_over(self) -> None:
        """Forget everything that was computed."""
        self.preempt(len(self.running))
        for draft in self.drafts.values():
            draft.start_over()
            draft.prefix.routes = None

    def retire(self, tickets: Iterable[int]) -> None:
        for ticket in tickets:
            draft = self.drafts.pop(ticket)
            (self.running if draft.held else self.waiting).remove(ticket)
            if draft.held:
                self._free_pages(draft)
            draft.prefix.requests -= 1
            if not draft.prefix.requests:
                del self.prefixes[draft.request.prompt_ids]

    def _free_pages(self, draft: Draft) -> None:
        self.free += draft.pages[draft.prefix_pages : draft.held].tolist()
        draft.held, prefix = 0, draft.prefix
        prefix.readers -= 1
        if not prefix.readers:
            self.free += prefix.pages
            prefix.is_filled = False

    def _take(self, count: int) -> list[int]:
        return [self.free.pop() for _ in range(count)]
