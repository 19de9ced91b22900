"""The weight gradients of all experts in one launch: each sums over its own run of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.gemm import common_values
from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import cdiv, power_of_two
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.records import Quantized


@Launcher
@triton.jit
def _expert_gradient_kernel(
    gradient: tl.tensor,
    x: tl.tensor,
    gradient_scale: tl.tensor,
    x_scale: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    experts: tl.constexpr,
    token_major: tl.constexpr,
    scale_strides: tl.constexpr,
    accumulate: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    earlier = tl.arange(0, experts)
    start = tl.sum(tl.load(counts + earlier, earlier < expert, 0)).to(tl.int32)
    end = tl.minimum(start + tl.load(counts + expert).to(tl.int32), tokens)
    if not token_major:
        # Transposed operands pad each expert's run, which keeps these loads wide.
        start, end = start // 16 * 16, end // 16 * 16
    ns = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)
    ks = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)
    sums = tl.zeros([tile_rows, tile_columns], tl.float32)
    for first in range(start, end, step):
        ts = first + tl.arange(0, step)
        if token_major:
            left = gradient + ns[:, None] + ts.to(tl.int64)[None, :] * rows
            right = x + ts.to(tl.int64)[:, None] * columns + ks[None, :]
        else:
            left = gradient + ns.to(tl.int64)[:, None] * tokens + ts[None, :]
            right = x + ts[:, None] + ks.to(tl.int64)[None, :] * tokens
        a = tl.load(left, (ns < rows)[:, None] & (ts < end)[None, :], 0.0)
        sums = tl.dot(a, tl.load(right, (ts < end)[:, None] & (ks < columns)[None, :], 0.0), sums)
    if gradient_scale is not None:
        sums *= tl.load(gradient_scale + ns * scale_strides[0], ns < rows, 0.0)[:, None]
    if x_scale is not None:
        sums *= tl.load(x_scale + ks * scale_strides[1], ks < columns, 0.0)[None, :]
    at = out + expert.to(tl.int64) * (rows * columns) + ns[:, None] * columns + ks[None, :]
    valid = (ns < rows)[:, None] & (ks < columns)[None, :]
    if accumulate:
        tl.atomic_add(at, sums, valid & (end > start), sem="relaxed")
    else:
        tl.store(at, sums, valid)


def expert_gradients(
    gradient: Quantized, x: Quantized, counts: Tensor, into: Tensor | None, target: Target = HOPPER
) -> Tensor:
    """Operands are [features, tokens]. Unless both are BF16 views, counts are multiples of 16."""
    a, b = common_values(gradient, x)
    token_major = a.itemsize == 2 and a.T.is_contiguous() and b.T.is_contiguous()
    if not token_major:
        a, b = a.contiguous(), b.contiguous()
    (rows, tokens), columns = a.shape, len(b)
    out = a.new_empty(len(counts), rows, columns, dtype=torch.float32) if into is None else into
    tile = (128, 256 if target.is_hopper and columns % 256 == 0 else 128)
    grid = (cdiv(columns, tile[1]), cdiv(rows, tile[0]), len(counts))
    tensors = (a, b, gradient.scale, x.scale, counts, out)
    scale_strides = tuple(int(scale is not None and len(scale) > 1) for scale in (gradient.scale, x.scale))
    layout = (tokens, rows, columns, power_of_two(len(counts)), token_major, scale_strides)
    launch = target.options() | {"num_warps": tile[1] // 32, "num_stages": 4 if tile[1] == 256 else 3}
    _expert_gradient_kernel[grid](*tensors, *layout, into is not None, *tile, 128 // a.itemsize, **launch)
    return out
