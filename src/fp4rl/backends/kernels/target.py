"""The instruction sets that the kernels are compiled for."""

from typing import Any, NamedTuple

import torch

from fp4rl.formats.elements import E4M3
from fp4rl.recipes import Operand


class Target(NamedTuple):
    is_hopper: bool
    """Whether TMA, wgmma, overlapped launches and 227 KB of shared memory may be used, and not just 99 KB."""
    has_e4m3: bool
    """Without it Triton refuses the type, so values are held in BF16, and packed forms are read as int8."""

    def options(self, overlapped: bool = False) -> dict[str, Any]:
        """Launch options. An `overlapped` kernel calls await_inputs(), and may start before the last has ended."""
        if self.is_hopper:
            return {"launch_pdl": overlapped}
        # Triton chooses instructions as for this older card, and assembles them for the real one. Left to itself
        # it would mix mma.sync with the card's newer products, which need not add in the same way.
        return {"arch": "sm89" if self.has_e4m3 else "sm80"}

    def values_dtype(self, operand: Operand) -> torch.dtype:
        return E4M3 if self.has_e4m3 and operand.fits_e4m3 else torch.bfloat16


HOPPER = Target(is_hopper=True, has_e4m3=True)
ADA = Target(is_hopper=False, has_e4m3=True)
AMPERE = Target(is_hopper=False, has_e4m3=False)
