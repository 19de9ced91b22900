"""Fills the cache for sequences that start, that resume after they were preempted, or that begin another turn."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PackedLayout, PagedCache, RowRuns
from fp4rl.backends.cache import MOST_TOKENS_AHEAD, SCRATCH_PAGE
from fp4rl.backends.layout import to_device
from fp4rl.models import Decoder, Pass
from fp4rl.sampler.drafts.prediction_head import PredictionHead
from fp4rl.sampler.scheduler import Indices, slots_at
from fp4rl.sampler.sequence import SequenceState

PREFILL_TOKENS = 8192
# Each of these rows has a page table of its own.
_APPENDED_TOKENS = 1024


class _Job(NamedTuple):
    sequence: SequenceState
    tokens: Indices
    """The prompt, with or without the response so far. The last is left to the next decoding step."""
    slots: Indices
    """[pools, tokens - 1]."""


def _slots(sequence: SequenceState, places: Indices) -> Indices:
    return slots_at(sequence.pages[:, None], places[:, None])[:, :, 0]


def _kept_slots(sequence: SequenceState, places: Indices, cache: PagedCache) -> Indices:
    """Where a ring's later token would take a slot, the earlier one goes to the scratch page."""
    slots = _slots(sequence, places)
    for own, pool in zip(slots, cache.pools, strict=True):
        if pool.use.ring is not None:
            own[: -pool.use.ring * PAGE_TOKENS] = SCRATCH_PAGE * PAGE_TOKENS
    return slots


def _whole_jobs(sequences: Sequence[SequenceState], cache: PagedCache) -> Iterator[_Job]:
    """A prefix has a job of its own, since a job leaves only its last recurrent state behind."""
    for sequence in sequences:
        prefix = sequence.prefix
        length = len(prefix.tokens)
        if length and not prefix.is_filled:
            yield _Job(
                sequence,
                np.array(sequence.request.prompt_ids, np.int64),
                _kept_slots(sequence, np.arange(length), cache),
            )
        prefix.is_filled = True
        if sequence.generated:
            own = _kept_slots(
                sequence, sequence.prefix_pages * PAGE_TOKENS + np.arange(sequence.generated), cache
            )
            slots = np.pad(own, ((0, 0), (length, 0)), constant_values=SCRATCH_PAGE * PAGE_TOKENS)
            yield _Job(sequence, np.array([*prefix.tokens, *sequence.inputs], np.int64), slots)


def _batches(jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    tokens = 0
    for job in jobs:
        if batch and tokens + len(job.tokens) > PREFILL_TOKENS:
            yield batch
            batch = []
            tokens = 0
        batch.append(job)
        tokens += len(job.tokens)
    if batch:
        yield batch


class _Run(NamedTuple):
    sequence: SequenceState
    inputs: range
    """Which of its inputs."""


def _appended_passes(sequences: Sequence[SequenceState], longest: int) -> Iterator[list[_Run]]:
    """The inputs that the cache lacks. A pass has at most one run of each sequence."""
    waiting = deque(
        _Run(sequence, range(sequence.cached_inputs, sequence.generated)) for sequence in sequences
    )
    while waiting:
        runs = []
        room = _APPENDED_TOKENS
        for _ in range(len(waiting)):
            if not room:
                break
            sequence, inputs = waiting.popleft()
            count = min(len(inputs), longest, room)
            runs.append(_Run(sequence, inputs[:count]))
            room -= count
            if count < len(inputs):
                waiting.append(_Run(sequence, inputs[count:]))
        yield runs


def _appended_rows(run: _Run) -> Indices:
    """[3 + pools, tokens]: each one's id, the id that follows it, its position, and its slots."""
    sequence, inputs = run
    numbers = np.array(inputs)
    tokens = sequence.inputs[inputs.start : inputs.stop + 1]
    slots = _slots(sequence, sequence.prefix_pages * PAGE_TOKENS + numbers)
    return np.vstack([tokens[:-1], tokens[1:], len(sequence.prefix.tokens) + numbers, slots])


class Prefiller:
    def __init__(
        self, model: Decoder, cache: PagedCache, record_routes: bool, head: PredictionHead | None
    ) -> None:
        self._model = model
        self._cache = cache
        self._record_routes = record_routes
        self._head = head

    def run(self, admitted: Sequence[SequenceState]) -> None:
        uncached = [sequence for sequence in admitted if not sequence.cached_inputs]
        for batch in _batches(_whole_jobs(uncached, self._cache)):
            self._run_whole(batch)
        if starting := [
            sequence for sequence in uncached if sequence.prefix.tokens and not sequence.generated
        ]:
            self._copy_states(starting)
        if continued := [
            sequence for sequence in admitted if 0 < sequence.cached_inputs < sequence.generated
        ]:
            self._append(continued)

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        # Kernels take each row as contiguous, and NumPy may stack into another order.
        return to_device(torch.from_numpy(np.ascontiguousarray(array)), self._model.device)

    def _pass(self, tokens: Tensor, following: Tensor, step: Pass) -> NDArray[np.int16] | None:
        """Returns the rows' routes, if they are recorded."""
        hidden = self._model(tokens, step)
        if self._head is not None:
            self._head(hidden, following, step)
        return step.routes.stacked().short().cpu().numpy() if self._record_routes else None

    def _run_whole(self, jobs: Sequence[_Job]) -> None:
        layout = PackedLayout([(0, [len(job.tokens) - 1]) for job in jobs], self._model.device)
        # Stacked, so that one copy takes them all to the device.
        rows = self._upload(
            np.hstack([np.vstack([job.tokens[:-1], job.tokens[1:], job.slots]) for job in jobs])
        )
        routes = self._pass(rows[0], rows[1], Pass(layout, self._cache, rows[2:]))
        if routes is None:
            return
        for job, segment in zip(jobs, layout.segments, strict=True):
            own = routes[segment.start : segment.start + segment.length]
            prefix = job.sequence.prefix
            if len(own) > len(prefix.tokens):
                job.sequence.note_routes(own)
            if prefix.routes is None:
                prefix.routes = own[: len(prefix.tokens)]

    def _copy_states(self, sequences: Sequence[SequenceState]) -> None:
        """Each starts from its prefix's."""
        for index, pool in enumerate(self._cache.pools):
            if pool.use.holds_states:
                pairs = [sequence.pages[index, [0, sequence.prefix_pages]] for sequence in sequences]
                self._cache.copy_pages(index, *self._upload(np.stack(pairs, axis=1)))

    def _append_runs(self, runs: Sequence[_Run], longest: int) -> NDArray[np.int16] | None:
        """The tokens pass as rows of one decoding step, since each layer stores all rows before any attends."""
        sequences = [run.sequence for run in runs]
        width = max(sequence.held_pages for sequence in sequences)
        table = np.full((len(self._cache.pools), len(runs), width), SCRATCH_PAGE, np.int32)
        for row, sequence in enumerate(sequences):
            table[:, row, : sequence.held_pages] = sequence.pages[:, : sequence.held_pages]
        prefix_lengths = self._upload(np.array([len(sequence.prefix.tokens) for sequence in sequences]))
        starts = self._upload(np.cumsum([0, *(len(run.inputs) for run in runs)]))
        rows = self._upload(np.hstack([_appended_rows(run) for run in runs]))
        # The copy is aligned, as the kernels were compiled for.
        batch = DecodeBatch(self._upload(table), prefix_lengths, rows[2].clone(), RowRuns(starts, longest))
        return self._pass(rows[0], rows[1], Pass(batch, self._cache, rows[3:]))

    def _append(self, sequences: Sequence[SequenceState]) -> None:
        has_windows = any(pool.use.ring and not pool.use.holds_states for pool in self._cache.pools)
        longest = MOST_TOKENS_AHEAD if has_windows else _APPENDED_TOKENS
        routes: dict[SequenceState, list[NDArray[np.int16]]] = {}
        for runs in _appended_passes(sequences, longest):
            if (rest := self._append_runs(runs, longest)) is not None:
                for sequence, inputs in runs:
                    routes.setdefault(sequence, []).append(rest[: len(inputs)])
                    rest = rest[len(inputs) :]
        for sequence, parts in routes.items():
            sequence.note_routes(np.concatenate(parts))
