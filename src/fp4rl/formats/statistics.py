"""What quantization did to a tensor."""

from dataclasses import dataclass

from torch import Tensor

from fp4rl.formats.scale_rules import BLOCK


@dataclass(frozen=True)
class QuantizationStatistics:
    relative_squared_error: float
    underflowed_elements: int
    """Non-zero inputs that decode to zero."""
    underflowed_blocks: int
    """Runs of 16 that held something and decode to all zeros."""


def quantization_statistics(original: Tensor, decoded: Tensor) -> QuantizationStatistics:
    original, decoded = original.detach().double(), decoded.double()
    energy = float(original.square().sum())
    held, kept = original != 0, decoded != 0
    lost_blocks = held.reshape(-1, BLOCK).any(1) & ~kept.reshape(-1, BLOCK).any(1)
    return QuantizationStatistics(
        relative_squared_error=float((decoded - original).square().sum()) / energy if energy else 0.0,
        underflowed_elements=int((held & ~kept).sum()),
        underflowed_blocks=int(lost_blocks.sum()),
    )
