"""Fills the cache for sequences that start, that resume after they were preempted, or that begin another turn."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PackedLayout, PagedCache
from fp4rl.backends.layout import to_device
from fp4rl.models import Decoder, Pass
from fp4rl.sampler.scheduler import Indices, slots_at
from fp4rl.sampler.sequence import SCRATCH_PAGE, SequenceState

PREFILL_TOKENS = 8192
# Each of these rows has a page table of its own.
_APPENDED_TOKENS = 1024


class _Job(NamedTuple):
    sequence: SequenceState
    tokens: Indices
    """The prefix, and then the sequence's inputs but for the last, which the next decoding step takes."""
    slots: Indices


def _slots(sequence: SequenceState, places: Indices) -> Indices:
    return slots_at(sequence.pages[None], places[:, None])[:, 0]


def _whole_job(sequence: SequenceState) -> _Job:
    prefix = sequence.prefix
    length = len(prefix.tokens)
    own_places = sequence.prefix_pages * PAGE_TOKENS + np.arange(sequence.generated)
    slots = _slots(sequence, np.concatenate([np.arange(length), own_places]))
    if prefix.is_filled:
        # Others are reading the prefix's pages.
        slots[:length] = SCRATCH_PAGE * PAGE_TOKENS
    tokens = np.array([*prefix.tokens, *sequence.inputs[:-1]], np.int64)
    return _Job(sequence, tokens, slots)


def _whole_jobs(sequences: Sequence[SequenceState]) -> Iterator[_Job]:
    for sequence in sequences:
        prefix = sequence.prefix
        if sequence.generated or (prefix.tokens and not prefix.is_filled):
            yield _whole_job(sequence)
        prefix.is_filled = True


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


def _run_whole(model: Decoder, cache: PagedCache, jobs: Sequence[_Job], record_routes: bool) -> None:
    layout = PackedLayout([(0, [len(job.tokens)]) for job in jobs], model.device)
    # Stacked, so that one copy takes both to the device.
    stacked = np.concatenate([np.stack([job.tokens, job.slots]) for job in jobs], axis=1)
    tokens, slots = to_device(torch.from_numpy(stacked), model.device)
    step = Pass(layout, cache, slots)
    model(tokens, step)
    if record_routes:
        routes = step.routes.stacked().short().cpu().numpy()
        for job, segment in zip(jobs, layout.segments, strict=True):
            own = routes[segment.start : segment.start + segment.length]
            job.sequence.note_routes(own)
            prefix = job.sequence.prefix
            if prefix.routes is None:
                prefix.routes = own[: len(prefix.tokens)]


def _appended_rows(sequence: SequenceState, table_row: int) -> Indices:
    """[5, tokens]: the id, slot, row of the page table, prefix length and position of each uncached input."""
    numbers = np.arange(sequence.cached_inputs, sequence.generated)
    tokens = sequence.inputs[sequence.cached_inputs : -1]
    slots = _slots(sequence, sequence.prefix_pages * PAGE_TOKENS + numbers)
    prefix_length = len(sequence.prefix.tokens)
    return np.stack(np.broadcast_arrays(tokens, slots, table_row, prefix_length, prefix_length + numbers))


def _append(
    model: Decoder, cache: PagedCache, sequences: Sequence[SequenceState], record_routes: bool
) -> None:
    """Inserted tokens pass as rows of one decoding step, since each layer stores all rows before any attends."""
    width = max(sequence.held_pages for sequence in sequences)
    table = np.full((len(sequences), width), SCRATCH_PAGE, np.int32)
    parts = []
    for table_row, sequence in enumerate(sequences):
        table[table_row, : sequence.held_pages] = sequence.pages[: sequence.held_pages]
        parts.append(_appended_rows(sequence, table_row))
    rows = to_device(torch.from_numpy(np.concatenate(parts, axis=1)), model.device)
    page_table = to_device(torch.from_numpy(table), model.device)
    routes = []
    for piece in rows.split(_APPENDED_TOKENS, dim=1):
        tokens, slots, table_rows, prefix_lengths, positions = [row.clone() for row in piece]
        step = Pass(DecodeBatch(page_table[table_rows], prefix_lengths, positions), cache, slots)
        model(tokens, step)
        if record_routes:
            routes.append(step.routes.stacked().short())
    if record_routes:
        counts = [sequence.generated - sequence.cached_inputs for sequence in sequences]
        for sequence, own in zip(sequences, torch.cat(routes).cpu().split(counts), strict=True):
            sequence.note_routes(own.numpy())


def prefill(
    model: Decoder, cache: PagedCache, admitted: Sequence[SequenceState], record_routes: bool
) -> None:
    uncached = [sequence for sequence in admitted if not sequence.cached_inputs]
    for batch in _batches(_whole_jobs(uncached)):
        _run_whole(model, cache, batch, record_routes)
    continued = [sequence for sequence in admitted if 0 < sequence.cached_inputs < sequence.generated]
    if continued:
        _append(model, cache, continued, record_routes)
