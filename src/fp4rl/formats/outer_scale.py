"""The FP32 scale over a whole tensor or row, which NVFP4 and FP8 share."""

from typing import Literal, get_args

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require_choice
from fp4rl.formats.elements import FP32_MAX, divide

Outer = Literal["tensor", "row"]


def check_input(x: Tensor, block_length: int, format_name: str) -> None:
    if not x.is_floating_point() or x.dim() == 0:
        raise UsageError(
            f"x is {x.dtype} of shape {tuple(x.shape)}, but {format_name} needs a floating-point tensor "
            "with at least one dimension."
        )
    if x.shape[-1] % block_length or x.shape[-1] == 0:
        raise UsageError(
            f"x has a last dimension of {x.shape[-1]}, but {format_name} needs a positive multiple of "
            f"{block_length}. Pad it with zeros."
        )


def outer_amax(x: Tensor, outer: Outer) -> Tensor:
    """max |x| in FP32: shape [1] for a tensor, x.shape[:-1] for rows. NaN propagates."""
    require_choice("outer", outer, get_args(Outer))
    if outer == "row":
        return x.abs().amax(-1).float()
    if x.numel() == 0:
        return x.new_zeros(1, dtype=torch.float32)
    smallest, largest = torch.aminmax(x)
    return torch.maximum(smallest.abs(), largest.abs()).float().view(1)


def encode_scale(amax: Tensor, peak: float) -> Tensor:
    """The factor that takes `amax` to `peak`: finite for zeros, and 1 for an infinite maximum."""
    scale = divide(peak, amax).clamp_(max=FP32_MAX)
    return scale.masked_fill_(scale == 0, 1.0)


def along_rows(per_row: Tensor, like: Tensor) -> Tensor:
    """Shape an outer scale or maximum so that it broadcasts over `like`."""
    return per_row.reshape(()) if per_row.numel() == 1 else per_row.reshape(*like.shape[:-1], 1)
