"""Samples responses. Its log-probs always come from its own decoding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.memory import free_bytes
from fp4rl.errors import UsageError, require
from fp4rl.models import Decoder
from fp4rl.response import Response
from fp4rl.sampler.decoding import Burst, DecodingRunner
from fp4rl.sampler.prefill import prefill
from fp4rl.sampler.scheduler import Scheduler
from fp4rl.sampler.sequence import pages_for
from fp4rl.sampler.settings import Request, Sampling

# Left free beside the cache, for a prefill's activations and the graphs.
_WORKING_BYTES = 3 << 30


class Generator(Protocol):
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]: ...


class Sampler:
    """In exact mode a response depends on its request alone: not on the others, nor on when it joined them."""

    def __init__(
        self,
        model: Decoder,
        max_batch: int = 256,
        cache_tokens: int | None = None,
        record_routes: bool = False,
        graphs: bool = True,
        top_tokens: int = 0,
    ) -> None:
        """`cache_tokens` defaults to what the requests can use, within the memory that is free."""
        require(max_batch >= 1, "max_batch", max_batch, "be at least 1")
        self.model, self.max_batch, self.cache_tokens = model, max_batch, cache_tokens
        self.record_routes = record_routes and model.config.experts is not None
        self.cache = model.new_cache()
        self.runner = DecodingRunner(model, self.cache, max_batch, self.record_routes, graphs, top_tokens)
        self.preemptions = 0
        """How often the cache ran out since the sampler was last idle."""
        self._scheduler, self._tickets = Scheduler(), itertools.count()
        self._ended: dict[int, Response] = {}
        self._layers = [layer for _, layer in model.quantized_layers()]
        self._revisions: list[tuple[object, object]] = []
        self._affordable_pages, self._has_newcomers = 0, False

    @property
    def busy(self) -> bool:
        """Whether step() has anything left to return. A sampler with no request holds no cache."""
        return self._can_decode or bool(self._ended)

    @property
    def _can_decode(self) -> bool:
        return len(self._scheduler.drafts) > len(self._scheduler.paused)

    def add(self, request: Request, sampling: Sampling, pauses: bool = False) -> int:
        """Queue a request, and return its ticket. One that cannot run is refused, and disturbs no other.

        With `pauses`, the response keeps its cache when step() returns it, until resume() or abort().
        """
        if not self._scheduler.drafts:
            self._wake()
        self._check(request, sampling)
        ticket, self._has_newcomers = next(self._tickets), True
        self._scheduler.add(ticket, request._replace(prompt_ids=tuple(request.prompt_ids)), sampling, pauses)
        return ticket

    def resume(self, ticket: int, inserted: Sequence[int]) -> None:
        """Append ids to a paused response, and sample its next turn. step() then returns all of its turns."""
        is_paused = ticket in self._scheduler.paused and ticket not in self._ended
        require(is_paused, "ticket", ticket, "be that of a paused response, which step() has returned")
        draft = self._scheduler.drafts[ticket]
        self._check(draft.request, draft.sampling, [*draft.inputs[1:], *inserted])
        self._scheduler.resume(ticket, list(inserted))
        self._has_newcomers = True

    def step(self) -> dict[int, Response]:
        """Decode one more token of each running response, or on a GPU up to 16. Returns those that ended."""
        if self._can_decode:
            self._decode()
        ended, self._ended = self._ended, {}
        return ended

    def so_far(self, ticket: int, start: int = 0) -> Response | None:
        """The tokens from `start` on of a response that is under way, for streaming. None if there are none.

        Of a response that has resumed, only the present turn's.
        """
        draft = self._scheduler.drafts.get(ticket)
        if draft is None or ticket in self._scheduler.paused:
            return None
        start = max(start, draft.turn_start)
        return draft.since(start) if draft.generated > start else None

    def abort(self, ticket: int) -> None:
        """Drop a request and free its cache. If it has been returned already, nothing happens."""
        self._ended.pop(ticket, None)
        if ticket in self._scheduler.drafts:
            self._retire([ticket])

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]:
        """One response for each request, in order. `progress` is told how many have just ended.

        Requests that were added before go on beside these, and the next step() returns those that ended.
        """
        tickets: list[int] = []
        try:
            tickets.extend(self.add(request, sampling) for request in requests)
            unfinished = set(tickets)
            while unfinished:
                if ended := unfinished.intersection(self._decode()):
                    unfinished -= ended
                    if progress:
                        progress(len(ended))
            return [self._ended[ticket] for ticket in tickets]
        finally:
            for ticket in tickets:
                self.abort(ticket)

    def _wake(self) -> None:
        self._scheduler, self.preemptions, self._revisions = Scheduler(max_running=self.max_batch), 0, []
        if self.cache_tokens is None:
            free = free_bytes(self.model.device)
            self._affordable_pages = max(free - _WORKING_BYTES, free // 2) // self.cache.page_bytes
        else:
            self._affordable_pages = 1 + self.cache_tokens // PAGE_TOKENS

    def _check(self, request: Request, sampling: Sampling, earlier: Sequence[int] = ()) -> None:
        """`earlier` are the tokens of the response's turns so far."""
        config, prompt = self.model.config, (*request.prompt_ids, *earlier)
        room = config.max_positions - sampling.max_new_tokens
        rule = f"be from 1 to {room}: the model's {config.max_positions} positions less max_new_tokens"
        require(0 < len(prompt) <= room, "a prompt's length", len(prompt), rule)
        for token in (min(prompt), max(prompt)):
            rule = f"be an id below {config.vocabulary}"
            require(0 <= token < config.vocabulary, "a prompt's token", token, rule)
        require(0 <= request.stream < 2**64, "a request's stream", request.stream, "be from 0 to 2^64 - 1")
        needed = pages_for(len(request.prompt_ids) - 1) + pages_for(len(earlier) + sampling.max_new_tokens)
        usable = self._affordable_pages - 1
        if needed > usable:
            source, fix = "cache_tokens", "Raise it."
            if self.cache_tokens is None:
                source, fix = "free memory", "Lower --max-new-tokens, or use --kv-cache fp8."
            raise UsageError(
                f"{source} holds a cache of {max(usable, 0) * PAGE_TOKENS} tokens, but a response needs "
                f"{needed * PAGE_TOKENS}. {fix}"
            )

    def _follow_weights(self) -> None:
        """No response mixes two versions of the weights: those under way start over with the new ones."""
        revisions = [layer.revision() for layer in self._layers]
        if revisions != self._revisions:
            if self._scheduler.paused or any(draft.turn_start for draft in self._scheduler.drafts.values()):
                raise UsageError(
                    "the weights have changed during a dialogue, which cannot start over. Abort it."
                )
            self.runner.follow_weights()
            self._scheduler.start_over()
            self._revisions = revisions

    def _grow_cache(self) -> None:
        scheduler = self._scheduler
        wanted = min(scheduler.most_pages, self._affordable_pages) if self._has_newcomers else 0
        if wanted > scheduler.pages:
            # By half at least, because growing copies the cache.
            pages = min(max(wanted, scheduler.pages * 3 // 2), self._affordable_pages)
            self.cache.grow(pages)
            scheduler.give_pages(pages)
        self._has_newcomers = False

    @torch.no_grad()
    def _decode(self) -> list[int]:
        scheduler, drafts = self._scheduler, self._scheduler.drafts
        self._follow_weights()
        try:
            self._grow_cache()
            admitted = [drafts[ticket] for ticket in scheduler.admit()]
            prefill(self.model, self.cache, admitted, self.record_routes)
            left = min(drafts[t].limit - drafts[t].generated for t in scheduler.running)
            steps = min(self.runner.burst_steps, left)
            running = scheduler.reserve(steps)
            burst = Burst.of(running, scheduler.page_table, steps)
            decoded = self.runner.run(burst, [draft.sampling for draft in running])
        except BaseException:
            # The cache may be half written or half moved. Another step() fills a new one from the tokens so far.
            scheduler.free_all_pages()
            scheduler.free, scheduler.pages, self._has_newcomers = [], 1, True
            self.cache.release()
            raise
        outputs, tokens = decoded.extras | {"logprobs": decoded.logprobs}, decoded.tokens.T.tolist()
        ended = [t for at, t in enumerate(scheduler.running) if drafts[t].extend(tokens[at], outputs, at)]
        self._ended |= {ticket: drafts[ticket].response() for ticket in ended}
        self.preemptions = scheduler.preemptions
        for ticket in ended:
            if drafts[ticket].pauses:
                scheduler.pause(ticket)
        self._retire([ticket for ticket in ended if not drafts[ticket].pauses])
        return ended

    def _retire(self, tickets: Sequence[int]) -> None:
        self._scheduler.retire(tickets)
        if not self._scheduler.drafts:
            self.cache.release()
