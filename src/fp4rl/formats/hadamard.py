"""The 16-point random Hadamard transform of Transformer Engine's NVFP4 recipe."""

import functools

import torch
from torch import Tensor

from fp4rl.formats.outer_scale import check_input

_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


@functools.cache
def _quarter_signs(device: torch.device) -> Tensor:
    return torch.tensor(_SIGNS, dtype=torch.float32, device=device) / 4


def hadamard_transform(x: Tensor) -> Tensor:
    """Rotate each run of 16 along the last dimension, which spreads outliers and keeps dot products.

    Butterflies fix the order of the FP32 sums, so devices agree. The result has x's dtype.
    """
    check_input(x, len(_SIGNS), "the Hadamard transform")
    runs = x.float().contiguous().view(-1, 16) * _quarter_signs(x.device)
    for stride in (8, 4, 2, 1):
        first, second = runs.view(-1, 2, stride).unbind(1)
        runs = torch.stack([first + second, first - second], dim=1)
    return runs.view(x.shape).to(x.dtype)
