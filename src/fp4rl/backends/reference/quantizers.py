"""Operands from the formats' own arithmetic. Values are always expanded to BF16."""

import torch
from torch import Tensor

from fp4rl.backends.records import Quantized
from fp4rl.formats import hadamard_transform, quantize_fp8, quantize_mxfp8
from fp4rl.formats.elements import count_changed_codes, pack_e2m1, unpack_e2m1
from fp4rl.formats.mxfp8 import MXFP8Tensor
from fp4rl.formats.nvfp4 import encode_nvfp4, scale_bytes, times_block_scales
from fp4rl.formats.outer_scale import outer_amax
from fp4rl.recipes import Operand


def _quantize_matrix(
    x: Tensor, operand: Operand, pack: bool, seed: int | None, amax: Tensor | None, moments: Tensor | None
) -> Quantized:
    if operand.format == "mxfp8":
        mx = quantize_mxfp8(x)
        values = mx.dequantize().bfloat16()
        return Quantized(values, None, mx.codes, mx.scales) if pack else Quantized(values)
    amax = outer_amax(x, operand.outer) if amax is None else amax
    if operand.format == "fp8":
        fp8 = quantize_fp8(x, operand.outer, amax=amax)
        return Quantized(fp8.codes.bfloat16(), fp8.scale, fp8.codes if pack else None, None, amax)
    seed = seed if operand.rounding == "stochastic" else None
    elements, scales = encode_nvfp4(x, amax, operand.block, operand.scales, seed, moments)
    codes, block_scales = (pack_e2m1(elements), scale_bytes(scales)) if pack else (None, None)
    values = times_block_scales(elements, scales).bfloat16()
    return Quantized(values, amax * (1 / operand.peak), codes, block_scales, amax)


def quantize(
    x: Tensor,
    operand: Operand,
    *,
    pack: bool = False,
    seed: int | None = None,
    amax: Tensor | None = None,
    out: Quantized | None = None,
    changed: Tensor | None = None,
    moments: Tensor | None = None,
) -> Quantized:
    if operand.rounding == "stochastic" and seed is None:
        seed = draw_seed()
    pack = pack or is_packed(out)
    if operand.format == "bf16":
        result = Quantized(x.bfloat16())
    elif x.dim() == 2:
        result = _quantize_matrix(x, operand, pack, seed, amax, moments)
    else:
        experts = [
            _quantize_matrix(
                matrix,
                operand,
                pack,
                seed and seed + index,
                None if amax is None else amax[index],
                None if moments is None else moments[index],
            )
            for index, matrix in enumerate(x)
        ]
        result = Quantized(
            *(None if parts[0] is None else torch.stack(parts) for parts in zip(*experts, strict=True))
        )
    return result if out is None else overwrite(out, result, operand, changed)


def is_packed(quantized: Quantized | None) -> bool:
    return quantized is not None and quantized.codes is not None


def draw_seed() -> int:
    """A rounding seed from torch's CPU generator, so that torch.manual_seed decides it on every device."""
    return int(torch.randint(1, 2**62, (), device="cpu"))


def overwrite(out: Quantized, new: Quantized, operand: Operand, changed: Tensor | None) -> Quantized:
    if changed is not None and operand.format == "nvfp4" and out.codes is not None and new.codes is not None:
        changed += count_changed_codes(out.codes, new.codes)
    for target, source in zip(out, new, strict=True):
        if target is not None and source is not None and not target.is_meta:
            target.copy_(source)
    return out


def _take_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else torch.cat([x, x.new_zeros(1, x.shape[1])])[rows]


def columns(x: Tensor, operand: Operand, rows: Tensor | None, factor: Tensor | None) -> Tensor:
    """What quantize_columns quantizes."""
    transposed = _take_rows(x if factor is None else x.float() * factor[:, None], rows).T
    return hadamard_transform(transposed) if operand.hadamard else transposed


def quantize_columns(
    x: Tensor,
    operand: Operand,
    rows: Tensor | None,
    *,
    factor: Tensor | None = None,
    row_amax: Tensor | None = None,
    seed: int | None = None,
) -> Quantized:
    return quantize(columns(x, operand, rows, factor), operand, seed=seed)


def expand(quantized: Quantized) -> Tensor:
    """The values, from the packed form if need be."""
    codes, block_scales = quantized.codes, quantized.block_scales
    if quantized.is_expanded:
        return quantized.expanded
    assert codes is not None
    if block_scales is None:
        return codes.bfloat16()
    if codes.dtype == torch.uint8:
        return times_block_scales(unpack_e2m1(codes), block_scales.float()).bfloat16()
    return MXFP8Tensor(codes, block_scales).dequantize().bfloat16()


def transpose(quantized: Quantized, rows: Tensor | None = None) -> Tensor:
    return _take_rows(expand(quantized), rows).mT


def dequantize(quantized: Quantized) -> Tensor:
    values = expand(quantized)
    return values if quantized.scale is None else (values.float() * quantized.scale.unsqueeze(-1)).bfloat16()
