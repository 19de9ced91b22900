"""The shared kernels with only the instructions of an A100, or of an L40S where the card has FP8.

It has run on Hopper alone. Every product is a chain of mma.sync steps, on newer cards too.
"""

import torch
from torch import Tensor

from fp4rl.backends.kernels.backend import KernelBackend
from fp4rl.backends.kernels.gemm import gemm
from fp4rl.backends.kernels.products import sorted_rows
from fp4rl.backends.kernels.target import ADA, AMPERE
from fp4rl.backends.kernels.tiling import SHORT_ROWS, multiprocessors
from fp4rl.backends.records import Dispatch, Quantized
from fp4rl.recipes import Recipe

UNTESTED = "the portable backend has run on Hopper alone, never on a card like this"
_FEW_ROWS = 32
_WIDENING_FP8 = (9, 10, 11)
"""On these generations the assembler turns FP8 mma.sync into conversions and FP16 products."""


def _packed_is_faster(rows: int, weight: Quantized, dispatch: Dispatch | None) -> bool:
    """Decoding costs arithmetic for every tile of rows, and expanding costs memory traffic once. Not timed."""
    if weight.codes is None or weight.codes.dtype != torch.uint8:
        return False
    matrices = 1 if dispatch is None else len(dispatch.counts)
    if not weight.is_expanded:
        return rows <= SHORT_ROWS * matrices
    fills_the_card = matrices * weight.codes.shape[-2] >= 64 * multiprocessors(weight.codes.device)
    return rows <= _FEW_ROWS * matrices and fills_the_card


class PortableBackend(KernelBackend):
    name = "portable"

    def __init__(self, capability: tuple[int, int], exact: bool = True) -> None:
        super().__init__(exact)
        self.capability, self.target = capability, ADA if capability >= (8, 9) else AMPERE
        self.expands_to_e4m3 = self.target.has_e4m3
        self.has_run_on_such_a_card = capability == (9, 0)

    def arithmetic(self, recipe: Recipe) -> str:
        line = super().arithmetic(recipe)
        if self.uses_fp8(recipe) and self.capability[0] in _WIDENING_FP8:
            line += " in library products, and FP16 ones in this backend's own"
        return line if self.has_run_on_such_a_card else f"{line}; {UNTESTED}"

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        if _packed_is_faster(sorted_rows(x, dispatch), weight, dispatch):
            return gemm(x, weight.packed_only(), dtype, bias, dispatch, target=self.target)
        return super().matmul(x, weight, dtype, bias, dispatch)
