"""Products of two packed NVFP4 operands. The tensor cores apply block scales; outer scales come afterwards."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.primitives import cdiv, power_of_two, zeros
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats import swizzle_scales

# Triton 3.6 compiles dot_scaled for sm_100 only with 128 rows.
_TILE = 128


def is_native(left: Quantized, right: Quantized) -> bool:
    if left.codes is None or right.codes is None or not left.codes.dtype == right.codes.dtype == torch.uint8:
        return False
    return left.codes.numel() > 0 and right.codes.shape[-1] % 16 == 0 and right.codes.shape[-2] % 16 == 0


def _dense(left: Quantized, right: Quantized) -> Tensor:
    assert left.codes is not None and left.block_scales is not None and left.scale is not None
    assert right.codes is not None and right.block_scales is not None and right.scale is not None
    a, b = (codes.view(torch.float4_e2m1fn_x2) for codes in (left.codes, right.codes))
    scales = swizzle_scales(left.block_scales), swizzle_scales(right.block_scales)
    sums = torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.float32)
    return sums.mul_(left.scale[:, None]).mul_(right.scale)


@triton.jit
def _grouped_kernel(
    x_codes: tl.tensor,
    x_block_scales: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    block_scales: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    gather: tl.tensor,
    out: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    experts: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One program for each expert and tile of columns. Scales are read unswizzled, so groups need no padding."""
    expert, earlier = tl.program_id(1), tl.arange(0, experts)
    begin = tl.sum(tl.load(counts + earlier, earlier < expert, 0))
    end = begin + tl.load(counts + expert)
    ns = tl.program_id(0) * tile + tl.arange(0, tile)
    weight_rows = expert.to(tl.int64) * columns + tl.minimum(ns, columns - 1)
    for first in range(begin, end, tile):
        rows = first + tl.arange(0, tile)
        sources = tl.minimum(rows, end - 1)
        if gather is not None:
            sources = tl.load(gather + sources)
        wide_sources = sources.to(tl.int64)[:, None]
        sums = zeros(tile, tile)
        for k in range(0, depth, tile):
            pairs, blocks = k // 2 + tl.arange(0, tile // 2), (k // 16 + tl.arange(0, tile // 16))[None, :]
            a = tl.load(
                x_codes + wide_sources * (depth // 2) + pairs[None, :], pairs[None, :] < depth // 2, 0
            )
            b = tl.load(
                codes + weight_rows[None, :] * (depth // 2) + pairs[:, None], pairs[:, None] < depth // 2, 0
            )
            a_scales = tl.load(
                x_block_scales + wide_sources * (depth // 16) + blocks, blocks < depth // 16, 0.0
            )
            b_scales = tl.load(
                block_scales + weight_rows[:, None] * (depth // 16) + blocks, blocks < depth // 16, 0.0
            )
            sums = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1", sums)
        sums *= tl.load(x_scales + sources)[:, None] * tl.load(weight_scales + weight_rows)[None, :]
        tl.store(
            out + rows.to(tl.int64)[:, None] * columns + ns[None, :],
            sums,
            (rows < end)[:, None] & (ns < columns)[None, :],
        )


def _grouped(x: Quantized, weight: Quantized, dispatch: Dispatch) -> Tensor:
    assert (
        x.codes is not None and x.scale is not None and weight.codes is not None and weight.scale is not None
    )
    experts, columns, pairs = weight.codes.shape
    out = x.scale.new_empty(len(x.codes if dispatch.sources is None else dispatch.sources), columns)
    _grouped_kernel[(cdiv(columns, _TILE), experts)](
        *(x.codes, x.block_scales, x.scale.expand(len(x.codes)).contiguous()),
        *(weight.codes, weight.block_scales, weight.scale.expand(experts, columns).contiguous()),
        *(dispatch.counts, dispatch.sources, out, columns, 2 * pairs, power_of_two(experts), _TILE),
    )
    return out


def native_product(left: Quantized, right: Quantized, dispatch: Dispatch | None) -> Tensor:
    """FP32 left·rightᵀ."""
    return _dense(left, right) if dispatch is None else _grouped(left, right, dispatch)
