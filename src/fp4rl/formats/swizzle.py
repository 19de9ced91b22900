"""The order in which Blackwell's tensor cores read block scales."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swizzle_scales(scales: Tensor) -> Tensor:
    """One-byte scales [R, C], zero-padded to 128 rows by 4 columns, as a flat run of 512-byte tiles."""
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    # A tile's row r goes to place r % 32, beside the three other rows that share that place.
    tiles = padded.view(padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)
