"""Launches packed_gemm.cu, which reads 4-bit weights as they are stored and so moves the fewest bytes."""

import functools
from importlib import resources
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.hopper import nvrtc
from fp4rl.backends.kernels.primitives import cdiv, power_of_two
from fp4rl.backends.kernels.tiling import PREFETCHED_BYTES, multiprocessors
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.formats.elements import E2M1_MAGNITUDES, E4M3, to_e4m3

_DEPTH, _COLUMNS = 256, 64


class PackedGemmPlan(NamedTuple):
    """How a product is spread over the card. It changes speed, never a result."""

    tokens: int
    groups: int
    """Warpgroups in a program, which take turns along K."""
    slots: int
    """Stages of weights that each of them fetches ahead."""


def kernel_source(tokens: int, stages: int, is_fp8: bool, groups: int = 1) -> str:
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
        f"#define TOKENS {tokens}\n#define GROUPS {groups}\n#define SLOTS {stages}\n#define IS_FP8 {int(is_fp8)}\n"
        f'#define WGMMA(sums, fragment, descriptor) asm volatile("{instruction}" '
        f': {outputs} : {inputs}, "l"(descriptor))\n'
        + resources.files(__package__).joinpath("packed_gemm.cu").read_text(encoding="utf-8")
    )


def shared_bytes(plan: PackedGemmPlan, itemsize: int) -> int:
    """The size of the kernel's struct Shared."""
    each_group = 2 * plan.tokens * _DEPTH * itemsize * 9 // 8 + plan.slots * _COLUMNS * _DEPTH * 9 // 16
    sums = plan.tokens * _COLUMNS * 4 if plan.groups > 1 else 16
    return 1024 + plan.groups * each_group + 4 * plan.tokens + sums


@functools.cache
def _kernel(plan: PackedGemmPlan, dtype: torch.dtype, device: torch.device) -> nvrtc.Kernel:
    source = kernel_source(plan.tokens, plan.slots, dtype == E4M3, plan.groups)
    return nvrtc.Kernel(
        source, "packed_gemm", 128 * plan.groups, shared_bytes(plan, dtype.itemsize), overlapped=True
    )


@functools.lru_cache(4096)
def choose_plan(
    rows: int, columns: int, depth: int, itemsize: int, experts: int, processors: int
) -> PackedGemmPlan:
    """From timings on an H200. Programs that share a multiprocessor hide each other's waits, without groups."""
    if experts:
        tokens = min(max(power_of_two(cdiv(2 * rows, experts)), 8), 64)
        return PackedGemmPlan(tokens, 1, 1 if depth <= 1024 else 2)
    fitting = [size for size in (8, 16, 32, 64) if columns // _COLUMNS * cdiv(rows, size) <= processors]
    if not fitting:
        return PackedGemmPlan(min(max(power_of_two(rows), 8), 64), 1, 2)
    return PackedGemmPlan(fitting[0], 4 if fitting[0] * itemsize**2 <= 32 else 2, 2)


@functools.cache
def _scale_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Eight bytes for each E4M3 scale: its products with E2M1's sizes, or itself times 2^119 in BF16."""
    scales = torch.arange(128, dtype=torch.uint8).view(E4M3).float()[:, None]
    if dtype == E4M3:
        return to_e4m3(scales * torch.tensor(E2M1_MAGNITUDES)).to(device)
    return (scales * 2.0**119).bfloat16().repeat(1, 4).to(device)


def can_multiply(x: Quantized, weight: Quantized, dtype: torch.dtype) -> bool:
    a, b = x.expanded, weight.expanded
    has_one_scale = weight.scale is not None and weight.scale.shape[-1] == 1
    scales_fit = has_one_scale and (x.scale is None or len(x.scale) == len(a))
    shapes_fit = (
        b.shape[-1] % _DEPTH == 0 and b.shape[-2] % _COLUMNS == 0 and len(a) > 0 and a.data_ptr() % 16 == 0
    )
    types_fit = a.dtype == b.dtype and dtype == torch.bfloat16
    return weight.has_nvfp4_codes and scales_fit and shapes_fit and types_fit and nvrtc.can_run(a.device)


def packed_gemm(
    x: Quantized,
    weight: Quantized,
    bias: Tensor | None,
    dispatch: Dispatch | None,
    plan: PackedGemmPlan | None = None,
) -> Tensor:
    a = x.expanded.contiguous()
    counts, gather, _ = dispatch or (None, None, None)
    rows, (columns, depth) = len(a if gather is None else gather), weight.expanded.shape[-2:]
    experts = 0 if counts is None else len(counts)
    plan = plan or choose_plan(rows, columns, depth, a.itemsize, experts, multiprocessors(a.device))
    # Which experts are needed is not known before the last kernel ends.
    prefetched = 0 if experts else min(PREFETCHED_BYTES * 16 // (9 * columns) // _DEPTH * _DEPTH, depth)
    out = a.new_empty(rows, columns, dtype=torch.bfloat16)
    operands = (a, x.scale, weight.codes, weight.block_scales, weight.scale, _scale_table(a.dtype, a.device))
    extras = (None if bias is None else bias.float(), counts, gather, out)
    grid = (columns // _COLUMNS, experts or cdiv(rows, plan.tokens))
    _kernel(plan, a.dtype, a.device).launch(grid, operands + extras, (rows, columns, depth, prefetched))
    return out
