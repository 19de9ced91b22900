"""Transposed operands for the backward pass. FP8 cores read both operands along the summed axis."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4rl.backends.kernels.launcher import Launcher
from fp4rl.backends.kernels.primitives import STABLE, cdiv, encode_scale, round_e4m3
from fp4rl.backends.kernels.quantizers import expanded, quantize
from fp4rl.backends.kernels.target import HOPPER, Target
from fp4rl.backends.kernels.unpacking import expand
from fp4rl.backends.records import Quantized
from fp4rl.backends.reference.quantizers import columns
from fp4rl.formats.elements import E4M3
from fp4rl.recipes import Operand

_TILE = (128, 128)


@Launcher
@triton.jit
def _transpose_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    factor: tl.tensor,
    amax: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    tile: tl.constexpr,
    target: tl.constexpr,
) -> None:
    """Copies E4M3 values, or with `amax` scales them by `factor` and rounds them to E4M3 on the way."""
    matrix = tl.program_id(2).to(tl.int64) * height * width
    targets = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])
    across = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])
    sources = (
        tl.where(targets < height, targets, -1)
        if rows is None
        else tl.load(rows + targets, targets < height, -1)
    )
    present = (sources >= 0)[:, None] & (across < width)[None, :]
    values = tl.load(x + matrix + sources.to(tl.int64)[:, None] * width + across[None, :], present, 0.0)
    if amax is not None:
        wide = values.to(tl.float32)
        if factor is not None:
            wide *= tl.load(factor + sources, sources >= 0, 0.0)[:, None]
        wide *= encode_scale(tl.load(amax), 448.0)
        if not target.is_hopper:
            wide = round_e4m3(wide, False)
        values = wide.to(out.dtype.element_ty)
        tl.store(scale, tl.load(amax) * (1.0 / 448.0), tl.program_id(0) + tl.program_id(1) == 0)
    offsets = matrix + across.to(tl.int64)[None, :] * height + targets[:, None]
    tl.store(out + offsets, values, (targets < height)[:, None] & (across < width)[None, :])


def _launch(
    x: Tensor,
    rows: Tensor | None,
    factor: Tensor | None,
    amax: Tensor | None,
    scale: Tensor | None,
    target: Target,
) -> Tensor:
    *leading, height, width = x.shape
    height = height if rows is None else len(rows)
    out = x.new_empty(*leading, width, height, dtype=E4M3 if target.has_e4m3 else torch.bfloat16)
    grid = (cdiv(height, _TILE[0]), cdiv(width, _TILE[1]), leading[0] if leading else 1)
    tensors = (x.contiguous(), rows, factor, amax, scale, out)
    _transpose_kernel[grid](*tensors, height, width, _TILE, target, num_warps=8, **STABLE, **target.options())
    return out


def transpose(quantized: Quantized, rows: Tensor | None = None, target: Target = HOPPER) -> Tensor:
    if rows is None and quantized.has_nvfp4_codes and not quantized.is_expanded:
        return expand(quantized, E4M3 if target.has_e4m3 else torch.bfloat16, target, transposed=True)
    return _launch(expanded(quantized, target).expanded, rows, None, None, None, target)


def quantize_columns(
    x: Tensor,
    operand: Operand,
    rows: Tensor | None,
    *,
    factor: Tensor | None = None,
    row_amax: Tensor | None = None,
    seed: int | None = None,
    target: Target = HOPPER,
) -> Quantized:
    if operand.format != "fp8" or operand.outer != "tensor" or operand.hadamard or not len(x):
        return quantize(columns(x, operand, rows, factor), operand, seed=seed, target=target)
    if row_amax is None:
        row_amax = torch.linalg.vector_norm(x, torch.inf, dim=1).float()
    amax = (row_amax if factor is None else row_amax * factor).amax(0, keepdim=True)
    scale = torch.empty_like(amax)
    return Quantized(_launch(x, rows, factor, amax, scale, target), scale, amax=amax)
