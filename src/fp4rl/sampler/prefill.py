"""Fills the cache for responses that start, or that resume after they were preempted."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fp4rl.backends import PAGE_TOKENS, PackedLayout, PagedCache
from fp4rl.backends.layout import to_device
from fp4rl.models import Decoder, Pass
from fp4rl.sampler.scheduler import Draft, Indices, Prefix, slots_at

PREFILL_TOKENS = 8192

_Job = tuple[Prefix, Indices]
"""[2, tokens]: the ids and slots of the prefix, and then of the response's inputs so far."""


def _jobs(admitted: Sequence[Draft]) -> Iterator[_Job]:
    for draft in admitted:
        prefix, length = draft.prefix, len(draft.prefix.tokens)
        if draft.generated or (length and not prefix.is_filled):
            places = np.r_[:length, draft.prefix_pages * PAGE_TOKENS + np.arange(draft.generated)]
            slots = slots_at(draft.pages[None], places[:, None])[:, 0]
            # If others are reading the prefix's pages, its repetition goes to the scratch page.
            slots[: length * prefix.is_filled] = 0
            yield prefix, np.stack([np.array([*prefix.tokens, *draft.inputs[:-1]], np.int64), slots])
        prefix.is_filled = True


def _run(model: Decoder, cache: PagedCache, jobs: Sequence[_Job], record_routes: bool) -> None:
    prefixes, rows = zip(*jobs, strict=True)
    layout = PackedLayout([(0, [part.shape[1]]) for part in rows], model.device)
    tokens, slots = to_device(torch.from_numpy(np.concatenate(rows, axis=1)), model.device)
    step = Pass(layout, cache, slots)
    model(tokens, step)
    if record_routes:
        routes = step.routes.stacked().short().cpu().numpy()
        for prefix, segment in zip(prefixes, layout.segments, strict=True):
            if prefix.routes is None:
                prefix.routes = routes[segment.start : segment.start + len(prefix.tokens)]


def prefill(model: Decoder, cache: PagedCache, admitted: Sequence[Draft], record_routes: bool) -> None:
    batch: list[_Job] = []
    tokens = 0
    for prefix, rows in _jobs(admitted):
        if batch and tokens + rows.shape[1] > PREFILL_TOKENS:
            _run(model, cache, batch, record_routes)
            batch, tokens = [], 0
        batch.append((prefix, rows))
        tokens += rows.shape[1]
    if batch:
        _run(model, cache, batch, record_routes)
