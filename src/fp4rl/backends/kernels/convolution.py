"""What Gated DeltaNet does before its recurrence: a short causal convolution, SiLU, and unit queries and keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends import states
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, await_inputs, cache_pointer, cdiv, pair_sum, zeros
from fp4rl.backends.kernels.target import Target
from fp4rl.backends.layout import PackedLayout, to_device
from fp4rl.backends.records import DeltaHeads, DeltaInputs
from fp4rl.backends.reference import delta_rule as reference
from fp4rl.backends.states import StateCache, packed_sources, recent_width

LAGS = tl.constexpr(states.MOST_TAPS - 1)
NO_SOURCE = tl.constexpr(states.NO_SOURCE)
UNIT_EPS = tl.constexpr(reference.UNIT_EPS)
_ROWS = 16
# From timings on an H200. One warp sums its rows without shared memory.
_BACKWARD_ROWS, _BACKWARD_WARPS = 8, 1
_TRANSPOSED_ROWS = 32


@triton.jit
def _tile(
    count: tl.tensor, heads: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program takes some rows of one head. Returns them, which of them exist, and the head's channels."""
    rows = (tl.program_id(0).to(tl.int64) * block + tl.arange(0, block))[:, None]
    return rows, rows < count, tl.program_id(1) * heads.key_dim + tl.arange(0, heads.key_dim)[None, :]


@triton.jit
def _weights(kernel: tl.tensor, channels: tl.tensor, lag: tl.constexpr, heads: tl.constexpr) -> tl.tensor:
    return tl.load(kernel + channels * heads.taps + (heads.taps - 1 - lag)).to(tl.bfloat16).to(tl.float32)


@triton.jit
def _taps(
    qkv: tl.tensor,
    sources: tl.tensor,
    recent: tl.tensor,
    tile: tl.tuple,
    stride: tl.constexpr,
    recent_stride: tl.constexpr,
    heads: tl.constexpr,
) -> list[tl.tensor]:
    """The rows' own inputs, and then those of ever earlier tokens."""
    rows, present, channels = tile
    taps = [tl.load(qkv + rows * stride + channels, present, 0.0).to(tl.float32)]
    for lag in tl.static_range(1, tl.constexpr(heads.taps)):
        source = tl.load(sources + rows * LAGS + (lag - 1), present, NO_SOURCE).to(tl.int64)
        tap = tl.load(qkv + source * stride + channels, source >= 0, 0.0)
        if recent is not None:
            cached = tl.load(recent + (-2 - source) * recent_stride + channels, source < NO_SOURCE, 0.0)
            tap = tl.where(source >= 0, tap, cached)
        taps += [tap.to(tl.float32)]
    return taps


@triton.jit
def _convolved(
    taps: list[tl.tensor], kernel: tl.tensor, channels: tl.tensor, heads: tl.constexpr
) -> tl.tensor:
    total = taps[0] * _weights(kernel, channels, 0, heads)
    for lag in tl.static_range(1, tl.constexpr(heads.taps)):
        total += taps[lag] * _weights(kernel, channels, lag, heads)
    return total


@triton.jit
def _head_scale(heads: tl.constexpr) -> tl.tensor:
    return tl.where(tl.program_id(1) < heads.key_heads, heads.key_dim**-0.5, 1.0)


@Launcher
@triton.jit(do_not_specialize=["count", "layer"])
def _mix_kernel(
    qkv: tl.tensor,
    sources: tl.tensor,
    kernel: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    addresses: tl.tensor,
    layer: tl.tensor,
    stride: tl.constexpr,
    recent_stride: tl.constexpr,
    heads: tl.constexpr,
    block: tl.constexpr,
    target: tl.constexpr,
) -> None:
    await_inputs(target)
    tile = _tile(count, heads, block)
    rows, present, channels = tile
    recent = None if addresses is None else cache_pointer(addresses + 2 * layer + 1, tl.bfloat16)
    total = _convolved(
        _taps(qkv, sources, recent, tile, stride, recent_stride, heads), kernel, channels, heads
    )
    mixed = total * tl.sigmoid(total)
    if tl.program_id(1) < 2 * heads.key_heads:
        mixed *= tl.rsqrt(pair_sum(mixed * mixed) + UNIT_EPS)[:, None] * _head_scale(heads)
    tl.store(
        out + rows * ((2 * heads.key_heads + heads.value_heads) * heads.key_dim) + channels, mixed, present
    )


def _grid(rows: int, heads: DeltaHeads, block: int) -> tuple[int, int]:
    return cdiv(rows, block), 2 * heads.key_heads + heads.value_heads


def mix(
    inputs: DeltaInputs, sources: Tensor, heads: DeltaHeads, cache: StateCache | None, target: Target
) -> Tensor:
    """BF16 [tokens, heads.channels]. Without a cache, every source must be a row."""
    qkv = inputs.qkv
    out = qkv.new_empty(qkv.shape)
    cached = (None, 0) if cache is None else (cache.table.addresses, cache.layer)
    constants = (qkv.stride(0), recent_width(heads), heads, _ROWS, target)
    _mix_kernel[_grid(len(qkv), heads, _ROWS)](
        qkv,
        sources,
        inputs.kernel,
        out,
        len(qkv),
        *cached,
        *constants,
        **STABLE,
        **target.options(overlapped=True),
    )
    return out


@Launcher
@triton.jit(do_not_specialize=["count"])
def _activation_backward_kernel(
    qkv: tl.tensor,
    sources: tl.tensor,
    kernel: tl.tensor,
    gradient: tl.tensor,
    kernel_partials: tl.tensor,
    count: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Replaces `gradient` with that of the convolution's sums."""
    width: tl.constexpr = (2 * heads.key_heads + heads.value_heads) * heads.key_dim
    tile = _tile(count, heads, block)
    rows, present, channels = tile
    taps = _taps(qkv, sources, None, tile, stride, 0, heads)
    total = _convolved(taps, kernel, channels, heads)
    sigmoid = tl.sigmoid(total)
    incoming = tl.load(gradient + rows * width + channels, present, 0.0).to(tl.float32)
    if tl.program_id(1) < 2 * heads.key_heads:
        activated = total * sigmoid
        factor = tl.rsqrt(tl.sum(activated * activated, 1) + UNIT_EPS)[:, None]
        unit = activated * factor
        incoming = (incoming - unit * tl.sum(incoming * unit, 1)[:, None]) * factor * _head_scale(heads)
    incoming *= sigmoid * (1 + total * (1 - sigmoid))
    tl.store(gradient + rows * width + channels, incoming, present)
    partials = kernel_partials + (tl.program_id(0).to(tl.int64) * width + channels) * heads.taps
    for lag in tl.static_range(tl.constexpr(heads.taps)):
        tl.store(partials + (heads.taps - 1 - lag), tl.sum(incoming * taps[lag], 0, keep_dims=True))


@Launcher
@triton.jit(do_not_specialize=["count"])
def _transposed_kernel(
    gradient: tl.tensor,
    sources: tl.tensor,
    kernel: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    heads: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each row's gradient from the readers that follow it directly."""
    width: tl.constexpr = (2 * heads.key_heads + heads.value_heads) * heads.key_dim
    rows, present, channels = _tile(count, heads, block)
    total = zeros(block, heads.key_dim)
    for lag in tl.static_range(tl.constexpr(heads.taps)):
        reads = rows + lag < count
        if lag > 0:
            reads &= tl.load(sources + (rows + lag) * LAGS + (lag - 1), reads, NO_SOURCE) == rows
        incoming = tl.load(gradient + (rows + lag) * width + channels, reads, 0.0).to(tl.float32)
        total += incoming * _weights(kernel, channels, lag, heads)
    tl.store(out + rows * width + channels, total, present)


def _distant_reads(layout: PackedLayout, taps: int) -> Tensor:
    """[3, count]: the reader, the tap and the source, wherever a continuation reads a prefix from afar."""
    sources = packed_sources(layout)[:, : taps - 1].long()
    adjacent = torch.arange(layout.rows)[:, None] - torch.arange(1, taps)
    readers, columns = ((sources >= 0) & (sources != adjacent)).nonzero().T
    return to_device(torch.stack([readers, taps - 2 - columns, sources[readers, columns]]), layout.device)


def mix_backward(
    gradient: Tensor,
    inputs: DeltaInputs,
    sources: Tensor,
    heads: DeltaHeads,
    layout: PackedLayout,
    target: Target,
) -> tuple[Tensor, Tensor]:
    """The gradients of the convolution's input and of its kernel. `gradient` is overwritten."""
    qkv, kernel = inputs.qkv, inputs.kernel
    grid = _grid(len(qkv), heads, _BACKWARD_ROWS)
    partials = qkv.new_empty(grid[0], len(kernel), dtype=torch.float32)
    _activation_backward_kernel[grid](
        qkv,
        sources,
        kernel,
        gradient,
        partials,
        len(qkv),
        qkv.stride(0),
        heads,
        _BACKWARD_ROWS,
        num_warps=_BACKWARD_WARPS,
        **target.options(),
    )
    out = torch.empty_like(gradient)
    _transposed_kernel[_grid(len(qkv), heads, _TRANSPOSED_ROWS)](
        gradient, sources, kernel, out, len(qkv), heads, _TRANSPOSED_ROWS, **target.options()
    )
    readers, taps, read = layout.derived(_distant_reads, heads.taps)
    distant = gradient[readers] * kernel.bfloat16().view(-1, heads.taps).T[taps]
    # Unlike index_add_, this adds in a fixed order.
    return out.index_put_((read,), distant, accumulate=True), partials.sum(0)
