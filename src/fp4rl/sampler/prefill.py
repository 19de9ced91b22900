"""Fills the cache for responses that start, that resume after they were preempted, or that begin another turn."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from fp4rl.backends import PAGE_TOKENS, DecodeBatch, PackedLayout, PagedCache
from fp4rl.backends.layout import to_device
from fp4rl.models import Decoder, Pass
from fp4rl.sampler.scheduler import Indices, slots_at
from fp4rl.sampler.sequence import Draft

PREFILL_TOKENS = 8192
# Each of these rows has a page table of its own.
_APPENDED_TOKENS = 1024

_Job = tuple[Draft, Indices]
"""[2, tokens]: the ids and slots of the prefix, and then of the response's inputs so far."""


def _whole_jobs(admitted: Sequence[Draft]) -> Iterator[_Job]:
    for draft in admitted:
        prefix, length = draft.prefix, len(draft.prefix.tokens)
        if draft.generated or (length and not prefix.is_filled):
            places = np.r_[:length, draft.prefix_pages * PAGE_TOKENS + np.arange(draft.generated)]
            slots = slots_at(draft.pages[None], places[:, None])[:, 0]
            # If others are reading the prefix's pages, its repetition goes to the scratch page.
            slots[: length * prefix.is_filled] = 0
            yield draft, np.stack([np.array([*prefix.tokens, *draft.inputs[:-1]], np.int64), slots])
        prefix.is_filled = True


def _batches(jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
    batch, tokens = list[_Job](), 0
    for job in jobs:
        if batch and tokens + job[1].shape[1] > PREFILL_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(job)
        tokens += job[1].shape[1]
    if batch:
        yield batch


def _run_whole(model: Decoder, cache: PagedCache, jobs: Sequence[_Job], record_routes: bool) -> None:
    drafts, rows = zip(*jobs, strict=True)
    layout = PackedLayout([(0, [part.shape[1]]) for part in rows], model.device)
    tokens, slots = to_device(torch.from_numpy(np.concatenate(rows, axis=1)), model.device)
    step = Pass(layout, cache, slots)
    model(tokens, step)
    if record_routes:
        routes = step.routes.stacked().short().cpu().numpy()
        for draft, segment in zip(drafts, layout.segments, strict=True):
            own = routes[segment.start : segment.start + segment.length]
            draft.note_routes(own)
            if draft.prefix.routes is None:
                draft.prefix.routes = own[: len(draft.prefix.tokens)]


def _append(model: Decoder, cache: PagedCache, drafts: Sequence[Draft], record_routes: bool) -> None:
    """Inserted tokens pass as rows of one decoding step, since each layer stores all rows before any attends."""
    table = np.zeros((len(drafts), max(draft.held for draft in drafts)), np.int32)
    parts = []
    for owner, draft in enumerate(drafts):
        table[owner, : draft.held] = draft.pages[: draft.held]
        numbers, length = np.arange(draft.reusable, draft.generated), len(draft.prefix.tokens)
        slots = slots_at(draft.pages[None], draft.prefix_pages * PAGE_TOKENS + numbers[:, None])[:, 0]
        parts.append(
            np.broadcast_arrays(draft.inputs[draft.reusable : -1], slots, owner, length, length + numbers)
        )
    rows = to_device(torch.from_numpy(np.concatenate(parts, axis=1)), model.device)
    page_table, routes = to_device(torch.from_numpy(table), model.device), []
    for piece in rows.split(_APPENDED_TOKENS, dim=1):
        tokens, row_slots, owners, prefix_lengths, positions = (row.clone() for row in piece)
        step = Pass(DecodeBatch(page_table[owners], prefix_lengths, positions), cache, row_slots)
        model(tokens, step)
        routes += [step.routes.stacked().short()] if record_routes else []
    if record_routes:
        counts = [draft.generated - draft.reusable for draft in drafts]
        for draft, own in zip(drafts, torch.cat(routes).cpu().split(counts), strict=True):
            draft.note_routes(own.numpy())


def prefill(model: Decoder, cache: PagedCache, admitted: Sequence[Draft], record_routes: bool) -> None:
    for batch in _batches(_whole_jobs([draft for draft in admitted if not draft.reusable])):
        _run_whole(model, cache, batch, record_routes)
    if continued := [draft for draft in admitted if 0 < draft.reusable < draft.generated]:
        _append(model, cache, continued, record_routes)
