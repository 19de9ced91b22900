"""Attention through PyTorch's cuDNN and FlashAttention kernels, for runs that are not exact."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.layout import PackedLayout, runs, to_device
from fp4rl.backends.records import Heads

_LONG_SEQUENCE = 1024
_WIDEST_CUDNN_HEAD = 128


class _Sequences(NamedTuple):
    key_rows: Tensor
    query_ends: Tensor
    key_ends: Tensor
    longest_query: int
    longest_key: int


def _sequences(layout: PackedLayout) -> _Sequences:
    """The library has no shared prefixes, so each segment gets its own copy of its prefix's keys."""
    spans = [
        span for s in layout.segments for span in ((s.prefix_start, s.prefix_length), (s.start, s.length))
    ]
    queries = [s.length for s in layout.segments]
    keys = [s.prefix_length + s.length for s in layout.segments]
    ends = [
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys)
    ]
    key_rows, query_ends, key_ends = (to_device(part, layout.device) for part in (runs(spans), *ends))
    return _Sequences(key_rows, query_ends, key_ends, max(queries), max(keys))


def _flash(rotated: Tensor, heads: Heads, layout: PackedLayout) -> tuple[Tensor, Tensor]:
    key_rows, *lengths = layout.derived(_sequences)
    k, v = rotated[:, heads.query :].index_select(0, key_rows).chunk(2, dim=1)
    q = rotated[:, : heads.query]
    out, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=heads.softmax_scale
    )
    return out.contiguous(), log_totals


class _Rectangle(NamedTuple):
    """Whole sequences of one length, each with its own copy of its prefix."""

    rows: Tensor | None
    """None if the packed rows already are that."""
    length: int
    places: Tensor
    """Where each packed row lies in it."""


def _rectangle(layout: PackedLayout) -> _Rectangle | None:
    """cuDNN is the faster kernel, but it compiles for each shape: worth it for long sequences of one length."""
    sequences = layout.continuations
    lengths = {s.prefix_length + s.length for s in sequences}
    if (
        len(lengths) != 1
        or min(lengths) < _LONG_SEQUENCE
        or any(s.prefix_length > s.length // 4 for s in sequences)
    ):
        return None
    rows = runs(
        [span for s in sequences for span in ((s.prefix_start, s.prefix_length), (s.start, s.length))]
    )
    if len(rows.unique()) != layout.rows - layout.padding:
        return None
    places = torch.zeros(layout.rows, dtype=torch.int64).scatter_reduce_(
        0, rows, torch.arange(len(rows)), "amax"
    )
    is_in_place = len(rows) == layout.rows - layout.padding
    gathered = None if is_in_place else to_device(rows, layout.device)
    return _Rectangle(gathered, min(lengths), to_device(places, layout.device))


def _cudnn(
    rotated: Tensor, heads: Heads, layout: PackedLayout, rectangle: _Rectangle
) -> tuple[Tensor, Tensor]:
    real = layout.rows - layout.padding
    whole = rotated[:real] if rectangle.rows is None else rotated.index_select(0, rectangle.rows)
    q, k, v = (part.unflatten(0, (-1, rectangle.length)).transpose(1, 2) for part in heads.split(whole))
    out, log_totals, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, is_causal=True, scale=heads.softmax_scale
    )
    log_totals = log_totals.flatten(2).transpose(0, 1).flatten(1).index_select(1, rectangle.places)
    # Padding rows borrow another row's output, and this gives them zero weights in the backward pass.
    log_totals[:, real:] = math.inf
    return out.transpose(1, 2).flatten(0, 1).index_select(0, rectangle.places), log_totals


def attend(rotated: Tensor, heads: Heads, layout: PackedLayout) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each softmax's denominator [heads, tokens]."""
    # Only some versions of cuDNN take wider heads, and only on some cards.
    rectangle = layout.derived(_rectangle) if heads.dim <= _WIDEST_CUDNN_HEAD else None
    out, log_totals = (
        _flash(rotated, heads, layout) if rectangle is None else _cudnn(rotated, heads, layout, rectangle)
    )
    return out, log_totals * math.log2(math.e)
