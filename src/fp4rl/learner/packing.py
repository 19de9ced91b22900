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

Group = list[int]
"""Indices of responses that share a prompt."""

_Placed = tuple[int, Segment]
"""A response's index, and its rows in the micro-batch."""


def _groups(responses: Sequence[Response], indices: Sequence[int]) -> Iterator[Group]:
    for _, group in itertools.groupby(indices, lambda index: responses[index].prompt_ids):
        yield list(group)


def _prefix_length(response: Response) -> int:
    """A prompt's last token is the first input of each response, so the group shares the rest."""
    return len(response.prompt_ids) - 1


def rows_of(responses: Sequence[Response], group: Group) -> int:
    return _prefix_length(responses[group[0]]) + sum(len(responses[index]) for index in group)


def plan_micro_batches(
    responses: Sequence[Response], indices: Sequence[int], budget: int
) -> list[list[Group]]:
    """Fill each micro-batch up to `budget` rows. A group is split only if it is larger than that.

    A response is never cut: one that is over the budget gets a micro-batch of its own.
    """
    batches: list[list[Group]] = []
    room = 0
    for group in _groups(responses, indices):
        # A group that is too large starts with one response, and takes the others as they fit.
        together = len(group) if rows_of(responses, group) <= budget else 1
        first = group[:together]
        if not batches or rows_of(responses, first) > room:
            batches.append([])
            room = budget
        batches[-1].append(first)
        room -= rows_of(responses, first)
        for index in group[together:]:
            if len(responses[index]) <= room:
                batches[-1][-1].append(index)
                room -= len(responses[index])
            else:
                batches.append([[index]])
                room = budget - rows_of(responses, [index])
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
    cutoffs: Tensor | None
    """The sampler's for each row, or -inf where it cut nothing. None if it cut none of these responses."""

    def unpadded(self, values: Tensor) -> Tensor:
        """Of `values`, which have an entry for each of `rows`, those that stand for a token."""
        return values[: len(self.places)]

    def by_response(self, values: Tensor) -> Tensor:
        """[rows, ...] as [responses, longest, ...], with zeros past each response's end."""
        zeros = values.new_zeros(len(self.indices) * self.longest, *values.shape[1:])
        return zeros.index_copy(0, self.places, self.unpadded(values)).unflatten(0, (-1, self.longest))


class MicroBatch(NamedTuple):
    layout: PackedLayout
    inputs: Tensor
    chunks: list[Chunk]
    routes: Tensor | None
    """The sampler's experts, int32 [expert layers, rows, top_k]."""
    responses: Sequence[Response] = ()
    """In the order of the layout's continuations."""


def _inputs(members: Sequence[Sequence[Response]], padding: int) -> Tensor:
    parts: list[Sequence[int] | np.ndarray] = []
    for group in members:
        parts.append(group[0].prompt_ids[:-1])
        for response in group:
            parts.append(response.prompt_ids[-1:])
            parts.append(response.token_ids[:-1])
    parts.append(np.zeros(padding, np.int64))
    return torch.from_numpy(np.concatenate([np.asarray(part, dtype=np.int64) for part in parts]))


def _routes(members: Sequence[Sequence[Response]], padding: int) -> Tensor | None:
    parts = []
    for group in members:
        for place, response in enumerate(group):
            if response.routes is None:
                return None
            # The group's first response brings the prefix's routes.
            start = 0 if place == 0 else _prefix_length(response)
            parts.append(response.routes[start:])
    routes = np.pad(np.concatenate(parts), ((0, padding), (0, 0), (0, 0)), mode="edge")
    return torch.from_numpy(routes).transpose(0, 1).int().contiguous()


def _cutoffs(members: Sequence[Response], padding: int, device: torch.device) -> Tensor | None:
    if all(response.cutoffs is None for response in members):
        return None
    parts = []
    for response in members:
        if response.cutoffs is None:
            parts.append(np.full(response.sampled_count, -np.inf, np.float32))
        else:
            parts.append(response.cutoffs[response.sampled])
    cutoffs = np.pad(np.concatenate(parts), (0, padding), constant_values=-np.inf)
    return to_device(torch.from_numpy(cutoffs), device)


def _chunk(
    responses: Sequence[Response], placed: Sequence[_Placed], row_multiple: int, device: torch.device
) -> Chunk:
    indices = [index for index, _ in placed]
    members = [responses[index] for index in indices]
    counts = [response.sampled_count for response in members]
    longest = max(counts)
    is_sampled = np.concatenate([response.sampled for response in members])
    # In NumPy, whose indexing starts no threads.
    all_rows = runs([(segment.start, segment.length) for _, segment in placed]).numpy()
    all_tokens = np.concatenate([response.token_ids for response in members])
    rows = torch.from_numpy(all_rows[is_sampled])
    targets = torch.from_numpy(all_tokens[is_sampled])
    places = runs([(place * longest, count) for place, count in enumerate(counts)])
    tokens = len(places)
    padding = -tokens % row_multiple
    # Stacked, so that one copy takes all three to the device.
    stacked = torch.nn.functional.pad(torch.stack([rows, targets, places]), (0, padding))
    rows, targets, places = to_device(stacked, device)
    top_ids = [response.top_ids for response in members if response.top_ids is not None]
    if top_ids:
        others = np.concatenate(top_ids)[is_sampled].astype(np.int64)
        others = np.pad(others, ((0, padding), (0, 0)))
        targets = torch.cat([targets[:, None], to_device(torch.from_numpy(others), device)], dim=1)
    cutoffs = _cutoffs(members, padding, device)
    return Chunk(to_device(torch.tensor(indices), device), rows, targets, places[:tokens], longest, cutoffs)


def _split_by_rows(placed: Iterable[_Placed], most_rows: int) -> Iterator[list[_Placed]]:
    part: list[_Placed] = []
    rows = 0
    for index, segment in placed:
        if part and rows + segment.length > most_rows:
            yield part
            part = []
            rows = 0
        part.append((index, segment))
        rows += segment.length
    yield part


def build_micro_batch(
    responses: Sequence[Response],
    groups: Sequence[Group],
    row_multiple: int,
    chunk_tokens: int,
    device: torch.device,
) -> MicroBatch:
    members = [[responses[index] for index in group] for group in groups]
    rows = sum(rows_of(responses, group) for group in groups)
    padding = -rows % row_multiple
    shapes = [(_prefix_length(group[0]), [len(response) for response in group]) for group in members]
    layout = PackedLayout(shapes, device, padding)
    indices = [index for group in groups for index in group]
    placed = zip(indices, layout.continuations, strict=True)
    chunks = [_chunk(responses, part, row_multiple, device) for part in _split_by_rows(placed, chunk_tokens)]
    routes = _routes(members, padding)
    if routes is not None:
        routes = to_device(routes, device)
    inputs = to_device(_inputs(members, padding), device)
    return MicroBatch(layout, inputs, chunks, routes, [responses[index] for index in indices])
