"""Native FP4 products for B200 and B300. THIS BACKEND HAS NEVER RUN ON THAT HARDWARE.

Everything but the FP4 products is the Hopper backend's Triton code, compiled for the newer card.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends.blackwell.products import is_native, native_product
from fp4rl.backends.hopper import HopperBackend
from fp4rl.backends.kernels import producers, quantizers, transposes
from fp4rl.backends.records import Dispatch, Gating, Norm, Quantized
from fp4rl.backends.reference.quantizers import columns
from fp4rl.backends.self_check import product_error
from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.recipes import Operand, Recipe, get_recipe

UNTESTED = "the blackwell backend has never run on Blackwell hardware"
# Both sides add exact products in FP32, in different orders.
_TOLERANCE = 1e-4


class BlackwellBackend(HopperBackend):
    name = "blackwell"

    def __init__(self) -> None:
        super().__init__(exact=False)

    def arithmetic(self, recipe: Recipe) -> str:
        is_w4a4 = recipe.activation.format == recipe.weight.format == "nvfp4"
        native = "native FP4 tensor cores where widths are multiples of 32, and emulated elsewhere"
        return f"{native if is_w4a4 else super().arithmetic(recipe)}; {UNTESTED}"

    @staticmethod
    def quantize(x: Tensor, operand: Operand, *, pack: bool = False, **options: Any) -> Quantized:
        return quantizers.quantize(x, operand, pack=pack or operand.format == "nvfp4", **options)

    @staticmethod
    def quantize_columns(x: Tensor, operand: Operand, rows: Tensor | None, **options: Any) -> Quantized:
        if operand.format != "nvfp4":
            return transposes.quantize_columns(x, operand, rows, **options)
        return quantizers.quantize(
            columns(x, operand, rows, options.get("factor")), operand, pack=True, seed=options.get("seed")
        )

    @staticmethod
    def norm(
        x: Tensor, residual: Tensor | None, norm: Norm, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor, Tensor | None]:
        return producers.norm(x, residual, norm, operand, pack or operand.format == "nvfp4", keep)

    @staticmethod
    def swiglu(
        gate_up: Tensor, operand: Operand, pack: bool, keep: bool, gating: Gating = "silu"
    ) -> tuple[Quantized, Tensor | None]:
        return producers.swiglu(gate_up, operand, pack or operand.format == "nvfp4", keep, gating)

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        if not is_native(x, weight):
            return super().matmul(x, weight, dtype, bias, dispatch)
        out = native_product(x, weight, dispatch)
        return (out if bias is None else out.add_(bias.to(dtype))).to(dtype)

    @staticmethod
    def input_gradient(
        gradient: Quantized, weight: Quantized, dtype: torch.dtype, counts: Tensor | None
    ) -> Tensor:
        if not is_native(gradient, weight):
            return HopperBackend.input_gradient(gradient, weight, dtype, counts)
        return native_product(gradient, weight, None if counts is None else Dispatch(counts)).to(dtype)

    @staticmethod
    def weight_gradient(
        gradient: Quantized, x: Quantized, counts: Tensor | None, into: Tensor | None
    ) -> Tensor:
        """Experts' weight gradients stay emulated: their runs of tokens do not align with the scales' tiles."""
        if counts is not None or not is_native(gradient, x):
            return HopperBackend.weight_gradient(gradient, x, counts, into)
        result = native_product(gradient, x, None)
        return result if into is None else into.add_(result)


def start_blackwell(device: torch.device, exact: bool) -> BlackwellBackend:
    """Refuses to start unless its dense and grouped products agree with the reference."""
    if exact:
        raise UsageError(
            "backend 'blackwell' cannot run in exact mode: its products' order is not fixed. Add --no-exact."
        )
    warnings.warn(f"{UNTESTED}; it is compared with the reference before use", stacklevel=2)
    backend = BlackwellBackend()
    for experts in (0, 3):
        error = product_error(backend, get_recipe("nvfp4"), device, experts)
        if not error < _TOLERANCE:
            raise Fp4rlError(
                f"backend 'blackwell' failed its start-up check: its {'grouped' if experts else 'dense'} product "
                f"differs from the reference by {error:.2g}. Use --backend reference."
            )
    return backend
