"""Fills the cache for responses that start, or that resume after they were preempted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fp4rl.backends import PackedLayout, PagedCache
from fp4rl.backends.layout import to_device
from fp4rl.models import Decoder, Pass
from fp4rl.sampler.scheduler import Indices, Prefix, Scheduler

PREFILL_TOKENS = 8192


class _Job(NamedTuple):
    prefix: Prefix
    tokens: Indices
    """The prefix, then the response's inputs so far."""
    slots: Indices


def _jobs(scheduler: Scheduler, admitted: Sequence[int], inputs: Indices) -> Iterator[_Job]:
    for index in admitted:
        prefix, generated = scheduler.prefixes[index], int(scheduler.generated[index])
        if generated or (prefix.tokens and not prefix.is_filled):
            prefix_slots = scheduler.slots(index, np.arange(len(prefix.tokens)))
            if prefix.is_filled:
                # Others are reading these pages: send the repeated prefix to the scratch page.
                prefix_slots = np.zeros_like(prefix_slots)
            tokens = np.concatenate([np.array(prefix.tokens, dtype=np.int64), inputs[index, :generated]])
            yield _Job(
                prefix,
                tokens,
                np.concatenate([prefix_slots, scheduler.own_slots(index, np.arange(generated))]),
            )
        prefix.is_filled = True


def _run(model: Decoder, cache: PagedCache, jobs: Sequence[_Job], record_routes: bool) -> None:
    layout = PackedLayout([(0, [len(job.tokens)]) for job in jobs], model.device)
    rows = np.concatenate([np.stack([job.tokens, job.slots]) for job in jobs], axis=1)
    tokens, slots = to_device(torch.from_numpy(rows), model.device)
    step = Pass(layout, cache, slots)
    model(tokens, step)
    if record_routes:
        routes = step.routes.stacked().short().cpu().numpy()
        for job, segment in zip(jobs, layout.segments, strict=True):
            if job.prefix.routes is None:
                job.prefix.routes = routes[segment.start : segment.start + len(job.prefix.tokens)]


def prefill(
    model: Decoder,
    cache: PagedCache,
    scheduler: Scheduler,
    admitted: Sequence[int],
    inputs: Indices,
    record_routes: bool,
) -> None:
    """`inputs` [responses, steps] holds each response's own inputs: its prompt's last token, then its samples."""
    batch: list[_Job] = []
    tokens = 0
    for job in _jobs(scheduler, admitted, inputs):
        if batch and tokens + len(job.tokens) > PREFILL_TOKENS:
            _run(model, cache, batch, record_routes)
            batch, tokens = [], 0
        batch.append(job)
        tokens += len(job.tokens)
    if batch:
        _run(model, cache, batch, record_routes)
