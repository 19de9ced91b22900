"""Attention through PyTorch's FlashAttention, for runs that are not exact."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.layout import PackedLayout, runs, to_device
from fp4rl.backends.records import Heads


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


def attend(rotated: Tensor, heads: Heads, layout: PackedLayout) -> tuple[Tensor, Tensor]:
    """The output, and log2 of each softmax's denominator [heads, tokens]."""
    key_rows, *lengths = layout.derived(_sequences)
    k, v = rotated[:, heads.query :].index_select(0, key_rows).chunk(2, dim=1)
    q = rotated[:, : heads.query]
    out, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=heads.softmax_scale
    )
    return out.contiguous(), log_totals * math.log2(math.e)
