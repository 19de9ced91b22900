"""Attention over packed sequences and over the cache, through PyTorch's own kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends.cache import PAGE_TOKENS, DecodeBatch, KVCache
from fp4rl.backends.layout import PackedLayout, Segment
from fp4rl.backends.records import Heads
from fp4rl.backends.reference.nvfp4_cache import read_heads
from fp4rl.backends.reference.producers import narrowed

# Gathering more elements than this at once costs a CPU fresh memory pages at every step.
_CPU_PIECE = 1 << 21


class _PaddedBatch(NamedTuple):
    query_rows: Tensor
    key_rows: Tensor
    visible: Tensor
    real: Tensor
    """Indices of the flattened queries that are not padding."""


def _padded(segments: list[Segment], window: int, device: torch.device) -> _PaddedBatch:
    start, length, prefix_start, prefix_length, _ = torch.tensor(segments).T.unsqueeze(-1)
    queries = torch.arange(int(length.max()))
    keys = torch.arange(int((prefix_length + length).max()))
    last = start + length - 1
    key_rows = torch.where(keys < prefix_length, prefix_start + keys, start + keys - prefix_length)
    ages = (prefix_length + queries)[:, None, :, None] - keys
    visible = (ages >= 0) & (ages < window) if window else ages >= 0
    # A query that only pads may lie beyond every key's window, and must not see nothing.
    visible |= (queries >= length)[:, None, :, None] & (keys == 0)
    real = (queries < length).flatten().nonzero().flatten()
    parts = ((start + queries).minimum(last), key_rows.minimum(last), visible, real)
    return _PaddedBatch(*(part.to(device) for part in parts))


def _padded_batches(layout: PackedLayout, may_pad: bool, window: int) -> list[_PaddedBatch]:
    """Segments of like size, so that padding stays in proportion to the work, or else of the same size."""
    by_size: dict[object, list[Segment]] = {}
    for segment in layout.segments:
        size = max(segment.length, 8).bit_length() if may_pad else (segment.prefix_length, segment.length)
        by_size.setdefault(size, []).append(segment)
    return [_padded(segments, window, layout.device) for segments in by_size.values()]


def attend(rotated: Tensor, heads: Heads, layout: PackedLayout) -> Tensor:
    q, k, v = heads.split(rotated)

    def gathered(x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)

    out = torch.empty_like(q)
    # In BF16, padding changes the result, and the gradient would then depend on how a batch is split.
    batches = layout.derived(_padded_batches, q.dtype != torch.bfloat16, heads.window)
    for query_rows, key_rows, visible, real in batches:
        inputs = (gathered(q, query_rows), gathered(k, key_rows), gathered(v, key_rows))
        padded = F.scaled_dot_product_attention(*inputs, visible, scale=heads.softmax_scale, enable_gqa=True)
        attended = padded.transpose(1, 2).flatten(0, 1).index_select(0, real)
        out.index_copy_(0, query_rows.flatten()[real], attended)
    return out


def attend_backward(
    gradient: Tensor, rotated: Tensor, saved: tuple[Tensor, ...], heads: Heads, layout: PackedLayout
) -> Tensor:
    with torch.enable_grad():
        inputs = rotated.detach().float().requires_grad_()
        (result,) = torch.autograd.grad(attend(inputs, heads, layout), inputs, gradient.float())
    return result.bfloat16()


def _read(cache: KVCache, index: Tensor, positions: Tensor) -> Tensor:
    if cache.is_nvfp4:
        return read_heads(cache, index, positions)
    entries = cache.entries.view(-1, cache.heads.dim).index_select(0, index.flatten()).view(*index.shape, -1)
    return entries.float() * cache.scales.flatten()[index].unsqueeze(-1) if cache.is_fp8 else entries


def attend_cached(rotated: Tensor, cache: KVCache, batch: DecodeBatch, dtype: torch.dtype) -> Tensor:
    heads = cache.heads
    batch = batch.row_by_row()
    last = batch.positions[:, None]
    prefix = batch.prefix_lengths[:, None]
    positions = torch.arange(int(last.max()) + 1, device=last.device)
    if heads.window:
        positions = positions[: heads.window] + (last - heads.window + 1).clamp(min=0)
    # Padding repeats the last token, because unwritten memory may hold NaN.
    read = positions.minimum(last)
    places = torch.where(read < prefix, read, read + -prefix % PAGE_TOKENS)
    pages = batch.page_table.gather(1, places // PAGE_TOKENS).long()
    head = torch.arange(2 * heads.kv, device=last.device)[:, None]
    index = (pages[:, None] * (2 * heads.kv) + head) * PAGE_TOKENS + (places % PAGE_TOKENS)[:, None]
    queries = rotated[:, : heads.query].unflatten(1, (heads.kv, -1)).to(dtype)
    visible = (positions <= last)[:, None, None]

    def attend_some(rows: Tensor, at: Tensor, q: Tensor, mask: Tensor) -> Tensor:
        k, v = _read(cache, rows, at).to(dtype).chunk(2, dim=1)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=heads.softmax_scale)

    sequences = max(_CPU_PIECE // (index[0].numel() * heads.dim), 1) if index.is_cpu else len(index)
    pieces = map(attend_some, *(part.split(sequences) for part in (index, read[:, None], queries, visible)))
    return narrowed(torch.cat(list(pieces)).flatten(1, 2), torch.bfloat16)
