"""Cutting responses into micro-batches, in which each group's prompt is computed once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4rl.backends import PackedLayout
from fp4rl.backends.layout import Segment, runs, to_device
from fp4rl.response import Response

Family = list[int]
"""Indices of responses that share a prompt."""


def _families(responses: Sequence[Response], indices: Sequence[int]) -> Iterator[Family]:
    return (
        list(family) for _, family in itertools.groupby(indices, lambda index: responses[index].prompt_ids)
    )


def rows_of(responses: Sequence[Response], family: Family) -> int:
    return len(responses[family[0]].prompt_ids) - 1 + sum(len(responses[index]) for index in family)


def plan_micro_batches(
    responses: Sequence[Response], indices: Sequence[int], budget: int
) -> list[list[Family]]:
    """Fill each micro-batch up to `budget` rows. A group is split only if it is larger than that.

    A response is never cut: one that is over the budget gets a micro-batch of its own.
    """
    batches: list[list[Family]] = []
    room = 0
    for family in _families(responses, indices):
        is_whole = rows_of(responses, family) <= budget
        is_open = False
        for part in [family] if is_whole else [[index] for index in family]:
            if is_open and len(responses[part[0]]) <= room:
                batches[-1][-1] += part
                room -= len(responses[part[0]])
                continue
            if rows_of(responses, part) > room or not batches:
                batches.append([])
                room = budget
            batches[-1].append(part)
            room -= rows_of(responses, part)
            is_open = True
    return batches


class Chunk(NamedTuple):
    """Whole responses whose logits are made together. Their loss is known at once, so none is made twice."""

    indices: Tensor
    rows: Tensor
    """The rows that predict their sampled tokens, then padding."""
    targets: Tensor
    """[rows], or [rows, 1 + count] if the responses hold the sampler's top tokens."""
    places: Tensor
    """Where each row, padding aside, lies in the flattened [responses, longest] matrix."""
    longest: int


class MicroBatch(NamedTuple):
    layout: PackedLayout
    inputs: Tensor
    chunks: list[Chunk]
    routes: Tensor | None
    """The sampler's experts, int32 [expert layers, rows, top_k]."""
    responses: Sequence[Response] = ()
    """In the order of the layout's continuations."""


def _routes(members: Sequence[Sequence[Response]], padding: int) -> Tensor | None:
    parts = []
    for family in members:
        prefix = len(family[0].prompt_ids) - 1
        for place, response in enumerate(family):
            if response.routes is None:
                return None
            parts.append(response.routes[prefix if place else 0 :])
    routes = np.pad(np.concatenate(parts), ((0, padding), (0, 0), (0, 0)), mode="edge")
    return torch.from_numpy(routes).transpose(0, 1).int().contiguous()


def _chunk(
    responses: Sequence[Response], members: Sequence[tuple[int, Segment]], multiple: int, device: torch.device
) -> Chunk:
    indices, segments = zip(*members, strict=True)
    counts = [responses[index].sampled_count for index in indices]
    longest, sampled = max(counts), np.concatenate([responses[index].sampled for index in indices])
    # In NumPy, whose indexing starts no threads.
    rows = torch.from_numpy(runs([(segment.start, segment.length) for segment in segments]).numpy()[sampled])
    targets = torch.from_numpy(np.concatenate([responses[index].token_ids for index in indices])[sampled])
    places = runs([(place * longest, count) for place, count in enumerate(counts)])
    padded = torch.nn.functional.pad(torch.stack([rows, targets, places]), (0, -len(rows) % multiple))
    rows, targets, padded_places = to_device(padded, device)
    tops = [top for index in indices if (top := responses[index].top_ids) is not None]
    if tops:
        others = np.pad(
            np.concatenate(tops)[sampled].astype(np.int64), ((0, len(rows) - len(places)), (0, 0))
        )
        targets = torch.cat([targets[:, None], to_device(torch.from_numpy(others), device)], dim=1)
    return Chunk(
        to_device(torch.tensor(indices), device), rows, targets, padded_places[: len(places)], longest
    )


def _runs_within(
    members: Iterable[tuple[int, Segment]], most_rows: int
) -> Iterator[list[tuple[int, Segment]]]:
    run: list[tuple[int, Segment]] = []
    rows = 0
    for index, segment in members:
        if run and rows + segment.length > most_rows:
            yield run
            run, rows = [], 0
        run.append((index, segment))
        rows += segment.length
    yield run


def build_micro_batch(
    responses: Sequence[Response],
    families: Sequence[Family],
    row_multiple: int,
    chunk_tokens: int,
    device: torch.device,
) -> MicroBatch:
    members = [[responses[index] for index in family] for family in families]
    padding = -sum(rows_of(responses, family) for family in families) % row_multiple
    shapes = [(len(family[0].prompt_ids) - 1, [len(response) for response in family]) for family in members]
    layout = PackedLayout(shapes, device, padding)
    parts: list[Sequence[int] | np.ndarray] = []
    for family in members:
        parts.append(family[0].prompt_ids[:-1])
        for response in family:
            parts += [response.prompt_ids[-1:], response.token_ids[:-1]]
    inputs = np.concatenate([np.asarray(part, dtype=np.int64) for part in [*parts, [0] * padding]])
    placed = zip(itertools.chain(*families), layout.continuations, strict=True)
    chunks = [_chunk(responses, run, row_multiple, device) for run in _runs_within(placed, chunk_tokens)]
    routes = _routes(members, padding)
    routes = None if routes is None else to_device(routes, device)
    return MicroBatch(
        layout, to_device(torch.from_numpy(inputs), device), chunks, routes, [*itertools.chain(*members)]
    )
