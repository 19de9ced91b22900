"""Samples responses. Its log-probs always come from its own decoding."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, get_args

import torch

from fp4rl.backends.memory import free_bytes, stranded_bytes
from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models import Decoder
from fp4rl.models.files.drafter import write_drafter
from fp4rl.nn.weight import Revision
from fp4rl.response import Response
from fp4rl.sampler.budget import CacheBudget
from fp4rl.sampler.burst import Burst, Decoded
from fp4rl.sampler.decoding import DecodingRunner
from fp4rl.sampler.drafts.prediction_head import PredictionHead, has_prediction_head
from fp4rl.sampler.drafts.speculator import usable_drafts
from fp4rl.sampler.prefill import Prefiller
from fp4rl.sampler.scheduler import Scheduler
from fp4rl.sampler.settings import Request, Sampling, Speculate
from fp4rl.sampler.verifying import LONGEST_RUN

# Left free beside the cache, for a prefill's activations and the graphs.
_WORKING_BYTES = 3 << 30
# A dialogue with recurrent states gains few tokens in a burst, which drafts reach in this many passes.
_UNSETTLED_PASSES = 8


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
        speculate: Speculate = "auto",
    ) -> None:
        """`cache_tokens` defaults to what the requests can use, within the memory that is free."""
        require(max_batch >= 1, "max_batch", max_batch, "be at least 1")
        require_choice("speculate", speculate, get_args(Speculate))
        self.model = model
        self.max_batch = max_batch
        self.cache_tokens = cache_tokens
        self.record_routes = record_routes and model.config.experts is not None
        self.speculate = usable_drafts(speculate, model)
        """The drafts in use, which may be fewer than were asked for. `auto` means that it has a drafter."""
        head = PredictionHead(model) if self.speculate == "auto" and has_prediction_head(model) else None
        self.cache = model.new_cache(*(head.mixers if head else ()))
        self._prefiller = Prefiller(model, self.cache, self.record_routes, head)
        # The drafter is fitted later, which no tensor that was made in inference mode allows.
        with torch.inference_mode(False):
            self.runner = DecodingRunner(
                model, self.cache, max_batch, self.record_routes, graphs, top_tokens, self.speculate, head
            )
        self.preemptions = 0
        """How often the cache ran out since the sampler was last idle."""
        self._scheduler = self._new_scheduler()
        self._tickets = itertools.count()
        self._ended: dict[int, Response] = {}
        """Responses that step() has yet to return."""
        self._layers = [layer for _, layer in model.quantized_layers()]
        self._revisions: list[Revision] = []
        """Of the layers, when the sequences under way began."""
        self._budget = CacheBudget(self.cache, 0, cache_tokens)
        self._has_newcomers = False
        """Whether the cache may have to grow."""
        self._counted_tokens = self._counted_passes = 0

    @property
    def tokens_per_pass(self) -> float:
        """What a response has gained in a pass, on average since the sampler was last idle. 1 without drafts."""
        return self._counted_tokens / self._counted_passes if self._counted_passes else 1.0

    def save_drafter(self, folder: Path) -> None:
        """Beside the model's files, where a later sampler of that model finds it. Nothing unless one was fitted."""
        speculator = self.runner.speculator
        if speculator is not None and speculator.drafter is not None and speculator.drafter.updates:
            write_drafter(folder, speculator.drafter.state(), speculator.drafter.updates)

    @property
    def busy(self) -> bool:
        """Whether step() has anything left to return. A sampler with no request holds no cache."""
        return self._can_decode or bool(self._ended)

    @property
    def _can_decode(self) -> bool:
        return len(self._scheduler.sequences) > len(self._scheduler.paused)

    def add(self, request: Request, sampling: Sampling, pauses: bool = False) -> int:
        """Queue a request, and return its ticket. One that cannot run is refused, and disturbs no other.

        With `pauses`, the response keeps its cache when step() returns it, until resume() or abort().
        """
        if not self._scheduler.sequences:
            self._wake()
        self._check(request, sampling)
        ticket = next(self._tickets)
        self._scheduler.add(ticket, request._replace(prompt_ids=tuple(request.prompt_ids)), sampling, pauses)
        self._has_newcomers = True
        return ticket

    def resume(self, ticket: int, inserted: Sequence[int]) -> None:
        """Append ids to a paused response, and sample its next turn. step() then returns all of its turns."""
        is_paused = ticket in self._scheduler.paused and ticket not in self._ended
        require(is_paused, "ticket", ticket, "be that of a paused response, which step() has returned")
        sequence = self._scheduler.sequences[ticket]
        self._check(sequence.request, sequence.sampling, [*sequence.inputs[1:], *inserted])
        self._scheduler.resume(ticket, list(inserted))
        self._has_newcomers = True

    def step(self) -> dict[int, Response]:
        """Decode for one pass, or on a GPU for up to 16. Returns the responses that ended.

        A pass adds a token to each running response, and more where its drafts were right.
        """
        if self._can_decode:
            self._decode()
        ended = self._ended
        self._ended = {}
        return ended

    def so_far(self, ticket: int, start: int = 0) -> Response | None:
        """The tokens from `start` on of a response that is under way, for streaming. None if there are none.

        Of a response that has resumed, only the present turn's.
        """
        sequence = self._scheduler.sequences.get(ticket)
        if sequence is None or ticket in self._scheduler.paused:
            return None
        start = max(start, sequence.turn_start)
        return sequence.since(start) if sequence.generated > start else None

    def abort(self, ticket: int) -> None:
        """Drop a request and free its cache. If it has been returned already, nothing happens."""
        self._ended.pop(ticket, None)
        if ticket in self._scheduler.sequences:
            self._retire([ticket])

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]:
        """One response for each request, in order. `progress` is told how many have just ended.

        Requests that were added before go on beside these, and the next step() returns those that ended.
        """
        tickets: list[int] = []
        try:
            for request in requests:
                tickets.append(self.add(request, sampling))
            unfinished = set(tickets)
            while unfinished:
                ended = unfinished.intersection(self._decode())
                unfinished -= ended
                if ended and progress:
                    progress(len(ended))
            return [self._ended[ticket] for ticket in tickets]
        finally:
            for ticket in tickets:
                self.abort(ticket)

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(self.max_batch, [pool.use for pool in self.cache.pools])

    def _wake(self) -> None:
        self._scheduler = self._new_scheduler()
        self.preemptions = 0
        self._counted_tokens = self._counted_passes = 0
        self._revisions = []
        free = free_bytes(self.model.device) - stranded_bytes(self.model.device)
        if self.runner.speculator is not None:
            self.runner.speculator.wake(may_fit=free >= 2 * _WORKING_BYTES)
        self._budget = CacheBudget(self.cache, max(free - _WORKING_BYTES, free // 2), self.cache_tokens)

    def _check(self, request: Request, sampling: Sampling, earlier: Sequence[int] = ()) -> None:
        """`earlier` are the tokens of the response's turns so far."""
        config = self.model.config
        prompt = (*request.prompt_ids, *earlier)
        room = config.max_positions - sampling.max_new_tokens
        rule = f"be from 1 to {room}: the model's {config.max_positions} positions less max_new_tokens"
        require(0 < len(prompt) <= room, "a prompt's length", len(prompt), rule)
        for token in (min(prompt), max(prompt)):
            rule = f"be an id below {config.vocabulary}"
            require(0 <= token < config.vocabulary, "a prompt's token", token, rule)
        require(0 <= request.stream < 2**64, "a request's stream", request.stream, "be from 0 to 2^64 - 1")
        self._budget.admit(len(request.prompt_ids) - 1, len(earlier) + sampling.max_new_tokens)

    def _follow_weights(self) -> None:
        """No response mixes two versions of the weights: those under way start over with the new ones."""
        revisions = [layer.revision() for layer in self._layers]
        if revisions == self._revisions:
            return
        scheduler = self._scheduler
        has_resumed = any(sequence.turn_start > 0 for sequence in scheduler.sequences.values())
        if scheduler.paused or has_resumed:
            raise UsageError("the weights have changed during a dialogue, which cannot start over. Abort it.")
        self.runner.follow_weights()
        scheduler.start_over()
        self._revisions = revisions

    def _grow_cache(self) -> None:
        scheduler = self._scheduler
        if self._budget.must_start_over(scheduler.pages):
            self._forget_cache()
        wanted = []
        for pool, held in enumerate(scheduler.pages):
            most = scheduler.most_pages(pool)
            # By half at least, because growing copies the cache.
            wanted.append(max(most, held * 3 // 2) if most > held else held)
        sizes = self._budget.sizes(wanted, scheduler.pages)
        if sizes != scheduler.pages and self._budget.is_tight(sizes) and stranded_bytes(self.model.device):
            # A layer's cache that is cut from a larger cached segment strands up to half of that segment.
            torch.cuda.empty_cache()
        for pool, pages in enumerate(sizes):
            if pages > scheduler.pages[pool]:
                self.cache.grow(pages, pool)
                scheduler.give_pages(pages, pool)

    def _forget_cache(self) -> None:
        """The next burst fills a new one from the tokens so far."""
        self._scheduler.forget_cache()
        self._has_newcomers = True
        self.cache.release()

    @torch.no_grad()
    def _decode(self) -> list[int]:
        """One burst. Returns the tickets of the responses that it ended."""
        self._follow_weights()
        try:
            passes, decoded = self._run_burst()
        except BaseException:
            # The cache may be half written or half moved.
            self._forget_cache()
            raise
        self.preemptions = self._scheduler.preemptions
        ended = self._extend_sequences(passes, decoded)
        self._end_turns(ended)
        return ended

    def _run_burst(self) -> tuple[int, Decoded]:
        """Returns its number of passes too."""
        scheduler = self._scheduler
        if self._has_newcomers:
            self._grow_cache()
            self._has_newcomers = False
        admitted = [scheduler.sequences[ticket] for ticket in scheduler.admit()]
        self._prefiller.run(admitted)
        # Each pass adds a token to each sequence, and none may pass its limit.
        tokens_left = min(sequence.limit - sequence.generated for sequence in scheduler.running_sequences())
        passes = min(self.runner.burst_steps, tokens_left)
        running = scheduler.reserve(tokens=passes)
        if self.runner.speculator is None:
            return passes, self.runner.run(Burst.of(running, scheduler.page_table, passes, self.cache))
        planner = self.runner.speculator.planner
        size = planner.choose(running)
        if size.has_drafts:
            if self.cache.holds_states and any(sequence.pauses for sequence in running):
                passes = min(passes, _UNSETTLED_PASSES)
            scheduler.reserve_if_free(tokens=passes * LONGEST_RUN)
        decoded = self.runner.run(
            Burst.of(running, scheduler.page_table, passes, self.cache, size.has_drafts * size.rows)
        )
        planner.note_burst(size, passes, decoded)
        return passes, decoded

    def _extend_sequences(self, passes: int, decoded: Decoded) -> list[int]:
        """Returns the tickets of those whose turn has ended."""
        sequences = self._scheduler.sequences
        tokens = decoded.tokens.T.tolist()
        serials = [[]] * len(tokens) if decoded.serials is None else decoded.serials.T.tolist()
        counts = decoded.counts.tolist()
        ended = []
        for column, (ticket, count) in enumerate(zip(self._scheduler.running, counts, strict=True)):
            if sequences[ticket].extend(tokens[column][:count], serials[column], decoded.outputs, column):
                ended.append(ticket)
            else:
                # One that ended went on decoding, and nobody knows in which pass it ended.
                self._counted_tokens += count
                self._counted_passes += passes
        return ended

    def _end_turns(self, tickets: Sequence[int]) -> None:
        done = []
        for ticket in tickets:
            sequence = self._scheduler.sequences[ticket]
            self._ended[ticket] = sequence.response()
            if sequence.pauses:
                self._scheduler.pause(ticket)
            else:
                done.append(ticket)
        self._retire(done)

    def _retire(self, tickets: Sequence[int]) -> None:
        self._scheduler.retire(tickets)
        if not self._scheduler.sequences:
            self.cache.release()
