"""Launches packed_gemm.cu, which reads 4-bit weights as they are stored and so moves the fewest bytes."""

import functools
from importlib import resources

import torch
from torch import Tensor

from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.primitives import cdiv, power_of_two
from fp4rl.backends.kernels.tiling import multiprocessors
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats.elements import E2M1_MAGNITUDES, E4M3, to_e4m3

_DEPTH, _COLUMNS = 256, 64
# Pipeline stages: for a program with a multiprocessor to itself, for several that share one, and by expert.
_STAGES = {"alone": 7, "sharing": 4, "experts": 4}
_MOST_SHARED_BYTES = 227 << 10


def kernel_source(tokens: int, stages: int, is_fp8: bool) -> str:
    sums = range(tokens // 2)
    shape, transposes = ("k32.f32.e4m3.e4m3", "") if is_fp8 else ("k16.f32.bf16.bf16", ", 0")
    first = len(sums)
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{tokens}{shape} {{{', '.join(f'%{i}' for i in sums)}}}, "
        f"{{{', '.join(f'%{first + i}' for i in range(4))}}}, %{first + 4}, 1, 1, 1{transposes};"
    )
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in sums)
    inputs = ", ".join(f'"r"(fragment[{i}])' for i in range(4))
    return (
        f"#define TOKENS {tokens}\n#define STAGES {stages}\n#define IS_FP8 {int(is_fp8)}\n"
        f'#define WGMMA(sums, fragment, descriptor) asm volatile("{instruction}" '
        f': {outputs} : {inputs}, "l"(descriptor))\n'
        + resources.files(__package__).joinpath("packed_gemm.cu").read_text(encoding="utf-8")
    )


@functools.cache
def _kernel(tokens: int, stages: int, dtype: torch.dtype, device: torch.device) -> nvrtc.Kernel:
    stage_bytes = _COLUMNS * _DEPTH * 9 // 16 + tokens * _DEPTH * dtype.itemsize
    stages = min(stages, (_MOST_SHARED_BYTES - 1024) // stage_bytes)
    return nvrtc.Kernel(
        kernel_source(tokens, stages, dtype == E4M3), "packed_gemm", 128, 1024 + stages * stage_bytes
    )


@functools.cache
def _scale_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Eight bytes for each E4M3 scale: its products with E2M1's sizes, or itself times 2^119 in BF16."""
    scales = torch.arange(128, dtype=torch.uint8).view(E4M3).float()[:, None]
    if dtype == E4M3:
        return to_e4m3(scales * torch.tensor(E2M1_MAGNITUDES)).to(device)
    return (scales * 2.0**119).bfloat16().repeat(1, 4).to(device)


def can_multiply(x: Quantized, weight: Quantized, dtype: torch.dtype) -> bool:
    a, b = x.expanded, weight.expanded
    is_nvfp4 = weight.codes is not None and weight.codes.dtype == torch.uint8
    has_one_scale = weight.scale is not None and weight.scale.shape[-1] == 1
    scales_fit = has_one_scale and (x.scale is None or len(x.scale) == len(a))
    shapes_fit = (
        b.shape[-1] % _DEPTH == 0 and b.shape[-2] % _COLUMNS == 0 and len(a) > 0 and a.data_ptr() % 16 == 0
    )
    types_fit = a.dtype == b.dtype and dtype == torch.bfloat16
    return is_nvfp4 and scales_fit and shapes_fit and types_fit and nvrtc.can_run(a.device)


def packed_gemm(x: Quantized, weight: Quantized, bias: Tensor | None, dispatch: Dispatch | None) -> Tensor:
    a = x.expanded.contiguous()
    counts, gather, _ = dispatch or (None, None, None)
    rows, (columns, depth) = len(a if gather is None else gather), weight.expanded.shape[-2:]
    column_tiles = columns // _COLUMNS
    if counts is None:
        processors = multiprocessors(a.device)
        fitting = [size for size in (8, 16, 32, 64) if column_tiles * cdiv(rows, size) <= processors]
        tokens = fitting[0] if fitting else min(max(power_of_two(rows), 8), 64)
        stages, height = _STAGES["alone" if fitting else "sharing"], cdiv(rows, tokens)
    else:
        tokens = min(max(power_of_two(cdiv(2 * rows, len(counts))), 8), 64)
        stages, height = _STAGES["experts"], len(counts)
    out = a.new_empty(rows, columns, dtype=torch.bfloat16)
    operands = (a, x.scale, weight.codes, weight.block_scales, weight.scale, _scale_table(a.dtype, a.device))
    extras = (None if bias is None else bias.float(), counts, gather, out)
    _kernel(tokens, stages, a.dtype, a.device).launch(
        (column_tiles, height), operands + extras, (rows, columns, depth)
    )
    return out
