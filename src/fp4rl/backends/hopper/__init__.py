"""Triton kernels for H100 and H200. These cards have no FP4 cores: FP4 values run exactly on FP8 or BF16 ones."""

import torch
from torch import Tensor

from fp4rl.backends.hopper import (
    attention,
    attention_backward,
    decoding,
    experts,
    library_attention,
    logprobs,
    nvrtc,
    producers,
    products,
    quantizers,
    rotary,
    transposes,
)
from fp4rl.backends.hopper.encoding import has_kernel
from fp4rl.backends.layout import PackedLayout
from fp4rl.backends.records import HOPPER_HEAD_SIZES, Dispatch, Heads, Quantized
from fp4rl.backends.self_check import decoding_differences
from fp4rl.errors import UsageError
from fp4rl.recipes import Recipe


class HopperBackend:
    name = "hopper"
    supports_graphs = True
    expands_to_e4m3 = True
    row_multiple = products.ROW_MULTIPLE

    quantize = staticmethod(quantizers.quantize)
    quantize_columns = staticmethod(transposes.quantize_columns)
    transpose = staticmethod(transposes.transpose)
    dequantize = staticmethod(quantizers.dequantize)
    norm = staticmethod(producers.norm)
    norm_backward = staticmethod(producers.norm_backward)
    swiglu = staticmethod(producers.swiglu)
    swiglu_backward = staticmethod(producers.swiglu_backward)
    add_product = staticmethod(products.add_product)
    input_gradient = staticmethod(products.input_gradient)
    weight_gradient = staticmethod(products.weight_gradient)
    rotate = staticmethod(rotary.rotate)
    rotate_backward = staticmethod(rotary.rotate_backward)
    attend_backward = staticmethod(attention_backward.attend_backward)
    attend_cached = staticmethod(decoding.attend_cached)
    score = staticmethod(logprobs.score)
    sample = staticmethod(logprobs.sample)
    logits_gradient = staticmethod(logprobs.logits_gradient)
    route = staticmethod(experts.route)
    dispatch = staticmethod(experts.dispatch)
    combine = staticmethod(experts.combine)
    combine_backward = staticmethod(experts.combine_backward)

    def __init__(self, exact: bool = True) -> None:
        self.exact = exact

    def expand(self, quantized: Quantized) -> Tensor:
        return quantizers.expanded(quantized).expanded

    def arithmetic(self, recipe: Recipe) -> str:
        cores = "FP8" if recipe.activation.fits_e4m3 and recipe.weight.fits_e4m3 else "BF16"
        has_fp4 = "nvfp4" in (recipe.activation.format, recipe.weight.format)
        line = (
            f"NVFP4 emulated without rounding on {cores} tensor cores" if has_fp4 else f"{cores} tensor cores"
        )
        if not all(has_kernel(operand) for operand in recipe.operands.values()):
            line += "; 16x16 blocks and stochastic rounding run as slower PyTorch operations"
        if recipe.weight.format == "nvfp4" and not nvrtc.is_available():
            line += "; without cuda-bindings, packed weights are expanded before every product"
        return line

    def check_attention(self, heads: Heads, fp8_cache: bool, device: torch.device) -> None:
        sizes = HOPPER_HEAD_SIZES
        if heads.dim not in sizes:
            raise UsageError(
                f"head_dim is {heads.dim}, but backend {self.name!r} needs one of {sizes}. Use --backend reference."
            )
        # The kernels' order of summation rests on how this version of Triton lays out their operands.
        if self.exact and (differences := decoding_differences(self, heads, fp8_cache, device)):
            raise UsageError(
                f"exact is true, but with this Triton {differences} outputs of decoding attention differ from the "
                f"full pass. Install Triton 3.6, or use {'--kv-cache bf16 or ' if fp8_cache else ''}--no-exact."
            )

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        return products.matmul(x, weight, dtype, bias, dispatch, self.exact)

    def attend(
        self, rotated: Tensor, heads: Heads, layout: PackedLayout
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        out, log_totals = (attention if self.exact else library_attention).attend(rotated, heads, layout)
        return out, (out, log_totals)
