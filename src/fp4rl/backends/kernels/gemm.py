"""The matrix product left·rightᵀ, dense or by expert.

Every output is one chain of tensor-core steps over ascending K, so no tile size changes a bit. FP8 must use
one instruction throughout (mma.sync and wgmma sum differently), so a short `left` becomes the narrow operand of a
swapped product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, await_inputs, cdiv, power_of_two, zeros
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.tiling import Tiling, choose_tiling, multiprocessors, portable_tiling
from fp4rl.backends.kernels.unpacking import PackedWeight, unpack
from fp4rl.backends.records import Dispatch, Quantized


class _Epilogue(NamedTuple):
    left_scale: Tensor | None
    right_scale: Tensor | None
    bias: Tensor | None


class _Problem(NamedTuple):
    columns: int
    experts: int
    """Rounded up to a power of two; 0 for a dense product."""
    real_experts: int
    left_scale_by_row: bool
    right_scale_by_row: bool
    right_is_transposed: bool
    """Stored [K, columns], which only 16-bit operands allow."""
    accumulate: bool
    packed_depth: int
    """K if the right operand is read packed, and otherwise 0."""


@triton.jit
def _tile_position(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Walks bands of eight row tiles, so that the tiles in flight share operands in L2."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def _prefetch(
    weight: tl.tensor,
    row_tiles: tl.tensor,
    depth: tl.tensor,
    column_tiles: tl.constexpr,
    problem: tl.constexpr,
    tiling: tl.constexpr,
) -> None:
    """The kernel before may still be running, and even writing this weight. L2 stays true to it."""
    row_tile, column_tile = _tile_position(tl.program_id(0), row_tiles, column_tiles)
    if row_tile == 0:
        halves = tl.arange(0, 2 * tiling.columns)
        rows = tl.minimum(column_tile * tiling.columns + halves // 2, problem.columns - 1)
        at = (weight + rows.to(tl.int64) * depth).to(tl.int64) + halves % 2 * (tiling.prefetched // 2)
        assembly: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
        size = tl.full([], tl.constexpr(tiling.prefetched // 2), tl.int32)
        tl.inline_asm_elementwise(assembly, "=r,l,r", [at, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_right(
    right: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    k: tl.tensor,
    depth: tl.tensor,
    problem: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    """[columns, K]."""
    if tiling.right_by_tma and problem.right_is_transposed:
        tile = right.load([expert * depth + k, column]).T
    elif tiling.right_by_tma:
        tile = right.load([expert * problem.columns + column, k])
    else:
        columns, ks = column + tl.arange(0, tiling.columns), k + tl.arange(0, tiling.depth)
        valid = (columns < problem.columns)[:, None] & (ks < depth)[None, :]
        matrix = right + tl.cast(expert, tl.int64) * problem.columns * depth
        if problem.right_is_transposed:
            tile = tl.load(matrix + columns[:, None] + ks[None, :] * problem.columns, valid, 0.0)
        else:
            tile = tl.load(matrix + columns[:, None] * depth + ks[None, :], valid, 0.0)
    return tile


@triton.jit
def _finish(
    sums: tl.tensor,
    epilogue: _Epilogue,
    sources: tl.tensor,
    columns: tl.tensor,
    expert: tl.tensor,
    dtype: tl.constexpr,
    problem: tl.constexpr,
) -> tl.tensor:
    factor = 1.0
    if epilogue.right_scale is not None:
        if problem.right_scale_by_row:
            at = epilogue.right_scale + expert * problem.columns + columns
            factor = tl.load(at, columns < problem.columns, 0.0)[None, :]
        else:
            factor = tl.load(epilogue.right_scale + expert)
    if epilogue.left_scale is not None:
        if problem.left_scale_by_row:
            factor = tl.load(epilogue.left_scale + sources)[:, None] * factor
        else:
            factor = tl.load(epilogue.left_scale) * factor
    sums *= factor
    if epilogue.bias is not None:
        sums += (
            tl.load(epilogue.bias + columns, columns < problem.columns, 0.0).to(dtype).to(tl.float32)[None, :]
        )
    return sums.to(dtype)


@Launcher
@triton.jit(do_not_specialize=["total_rows"])
def _gemm_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    epilogue: _Epilogue,
    counts: tl.tensor,
    gather: tl.tensor,
    prefetched: tl.tensor,
    total_rows: tl.tensor,
    depth: tl.tensor,
    dtype: tl.constexpr,
    problem: tl.constexpr,
    tiling: tl.constexpr,
    target: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (problem.columns + tiling.columns - 1) // tiling.columns
    if prefetched is not None:
        _prefetch(prefetched, tl.cdiv(total_rows, tiling.rows), depth, column_tiles, problem, tiling)
    if not tiling.waits_late:
        await_inputs(target)
    if counts is None:
        row_tiles = tl.cdiv(total_rows, tiling.rows)
    else:
        experts = tl.arange(0, problem.experts)
        sizes = tl.load(counts + experts, experts < problem.real_experts, 0).to(tl.int32)
        tiles = tl.cdiv(sizes, tiling.rows)
        tile_ends, row_ends = tl.cumsum(tiles, 0), tl.cumsum(sizes, 0)
        row_tiles = tl.sum(tiles)
    for tile in tl.range(
        tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=tiling.persistent
    ):
        if counts is None:
            row_tile, column_tile = _tile_position(tile, row_tiles, column_tiles)
            expert, row, end = 0, row_tile * tiling.rows, total_rows
        else:
            row_tile, column_tile = tile // column_tiles, tile % column_tiles
            expert = tl.sum((tile_ends <= row_tile).to(tl.int32))
            mine = experts == expert
            row = tl.sum(tl.where(mine, row_ends - sizes + (row_tile - tile_ends + tiles) * tiling.rows, 0))
            end = tl.minimum(tl.sum(tl.where(mine, row_ends, 0)), total_rows)
        column = column_tile * tiling.columns
        rows = row + tl.arange(0, tiling.rows)
        sources = tl.minimum(rows, end - 1)
        if gather is not None:
            sources = tl.load(gather + sources)
        sums = zeros(tiling.columns, tiling.rows) if tiling.swapped else zeros(tiling.rows, tiling.columns)
        for step in range(tl.cdiv(depth, tiling.depth)):
            k = step * tiling.depth
            if tiling.left_by_tma:
                a = left.load([row, k])
            else:
                ks = k + tl.arange(0, tiling.depth)
                a = tl.load(
                    left + sources.to(tl.int64)[:, None] * depth + ks[None, :], (ks < depth)[None, :], 0.0
                )
            if problem.packed_depth:
                ns = tl.minimum(column + tl.arange(0, tiling.columns), problem.columns - 1)
                weight_rows = tl.cast(expert, tl.int64) * problem.columns + ns
                b = unpack(right, weight_rows, step, problem.packed_depth, tiling.depth, a.dtype)
            else:
                b = _load_right(right, expert, column, k, depth, problem, tiling)
            sums = tl.dot(b, a.T, sums) if tiling.swapped else tl.dot(a, b.T, sums)
        if tiling.waits_late:
            await_inputs(target)
        columns = column + tl.arange(0, tiling.columns)
        result = _finish(
            sums.T if tiling.swapped else sums, epilogue, sources, columns, expert, dtype, problem
        )
        if tiling.out_by_tma:
            _store_by_tma(out, result, row, column, problem.accumulate, tiling.out_columns)
        else:
            at = out + rows.to(tl.int64)[:, None] * problem.columns + columns[None, :]
            valid = (rows < end)[:, None] & (columns < problem.columns)[None, :]
            if problem.accumulate:
                result = (result.to(tl.float32) + tl.load(at, valid).to(tl.float32)).to(dtype)
            tl.store(at, result, valid)


@triton.jit
def _store_by_tma(
    out: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    accumulate: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """In slices, because the staging buffer takes shared memory from the pipeline."""
    if tile.shape[1] > width:
        half: tl.constexpr = tile.shape[1] // 2
        first, second = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, half]), (0, 2, 1)))
        _store_by_tma(out, first, row, column, accumulate, width)
        _store_by_tma(out, second, row, column + half, accumulate, width)
    elif accumulate:
        out.atomic_add([row, column], tile)
    else:
        out.store([row, column], tile)


def _suits_tma(matrix: Tensor) -> bool:
    return matrix.data_ptr() % 16 == 0 and matrix.shape[-1] * matrix.itemsize % 16 == 0


def _described(matrix: Tensor, by_tma: bool, *block: int) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix.view(-1, matrix.shape[-1]), list(block)) if by_tma else matrix


def common_values(left: Quantized, right: Quantized) -> tuple[Tensor, Tensor]:
    """Both operands in one type. Every E4M3 number is a BF16 number."""
    a, b = left.expanded, right.expanded
    return (a, b) if a.dtype == b.dtype else (a.bfloat16(), b.bfloat16())


def gemm(
    left: Quantized,
    right: Quantized,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    dispatch: Dispatch | None = None,
    into: Tensor | None = None,
    tiling: Tiling | None = None,
    target: Target = HOPPER,
) -> Tensor:
    """If `right` is held packed only, it is decoded on the way. It must then be NVFP4, and the target portable."""
    is_packed = not right.is_expanded
    a, b = common_values(left, right)
    transposed = not b.is_contiguous() and b.itemsize == 2 and b.mT.is_contiguous()
    a, stored = a.contiguous(), b.mT if transposed else b.contiguous()
    counts, gather, _ = dispatch or (None, None, None)
    rows, (columns, depth) = len(a if gather is None else gather), b.shape[-2:]
    out = a.new_empty(rows, columns, dtype=dtype) if into is None else into
    if not out.numel():
        return out
    experts = 0 if counts is None else len(counts)
    if tiling is None and target.is_hopper:
        tiling = choose_tiling(rows, columns, a.itemsize, experts, dtype.itemsize, a.device)
    elif tiling is None:
        tiling = portable_tiling(rows, columns, a.itemsize, experts, is_packed, a.device)
    tiling = tiling._replace(
        left_by_tma=tiling.left_by_tma and gather is None and _suits_tma(a),
        # A tile that ran past one expert's transposed matrix would read the next expert's.
        right_by_tma=tiling.right_by_tma and _suits_tma(stored) and not (transposed and depth % tiling.depth),
        out_by_tma=tiling.out_by_tma and not experts and _suits_tma(out),
        prefetched=min(tiling.prefetched, depth * b.itemsize // 32 * 32)
        if tiling.prefetched and not transposed and _suits_tma(stored)
        else 0,
    )
    problem = _Problem(
        columns=columns,
        experts=power_of_two(experts),
        real_experts=experts,
        left_scale_by_row=left.scale is not None and len(left.scale) == len(a),
        right_scale_by_row=right.scale is not None and right.scale.shape[-1] > 1,
        right_is_transposed=transposed,
        accumulate=into is not None,
        packed_depth=depth * is_packed,
    )
    most_tiles = min(cdiv(rows, tiling.rows) + experts, rows) * cdiv(columns, tiling.columns)
    right_block = (tiling.depth, tiling.columns) if transposed else (tiling.columns, tiling.depth)
    operands = (
        _described(a, tiling.left_by_tma, tiling.rows, tiling.depth),
        PackedWeight.of(right) if is_packed else _described(stored, tiling.right_by_tma, *right_block),
        _described(out, tiling.out_by_tma, tiling.rows, tiling.out_columns),
        _Epilogue(left.scale, right.scale, bias),
    )
    launch = target.options(tiling.overlapped) | {"num_warps": tiling.warps, "num_stages": tiling.stages}
    _gemm_kernel[(min(most_tiles, multiprocessors(a.device)) if tiling.persistent else most_tiles,)](
        *operands,
        counts,
        gather,
        stored if tiling.prefetched else None,
        rows,
        depth,
        _TRITON_TYPES[dtype],
        problem,
        tiling,
        target,
        **launch,
        **STABLE,
    )
    return out


_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
