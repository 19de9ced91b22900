"""The FP8 layers of a mixed checkpoint, which both dialects store under the same names."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.errors import UsageError
from fp4rl.formats.elements import E4M3
from fp4rl.models.files.tensors import TensorReader

INPUT_SCALE = "input_scale"
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
"""Either one is a multiplier, whatever the second's name suggests."""


class FP8Scales(NamedTuple):
    values: Tensor
    """FP32 [..., rows, 1], or with `block` one for each block."""
    block: tuple[int, int] | None = None

    def spread(self, shape: tuple[int, ...]) -> Tensor:
        """In a shape that broadcasts over the weight's."""
        if self.block is None:
            return self.values
        rows, columns = self.block
        spread = self.values.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return spread[..., : shape[-2], : shape[-1]]


def read_fp8_codes(raw: TensorReader, name: str, shape: tuple[int, ...]) -> Tensor:
    codes = raw.read(name, shape)
    if codes.dtype != E4M3:
        raise UsageError(
            f"{name} in {raw.folder} is {codes.dtype}, but with its scales it must be E4M3. Use another checkpoint."
        )
    if codes.bfloat16().isnan().any():
        raise UsageError(f"{name} in {raw.folder} holds NaN. Use another checkpoint.")
    return codes


def read_fp8_scales(
    raw: TensorReader, name: str, shape: tuple[int, ...], block: tuple[int, int]
) -> FP8Scales:
    """Their shape says whether they are by matrix, by row or by block. `shape` is that of the weight, `name`."""
    keys = [name.removesuffix("weight") + leaf for leaf in WEIGHT_SCALES]
    key = next((key for key in keys if key in raw.files), keys[0])
    stored = raw.read(key)
    values = stored.float()
    if not stored.is_floating_point() or not ((values >= 0) & values.isfinite()).all():
        raise UsageError(
            f"{key} in {raw.folder} must hold finite floats that are not negative, but does not."
        )

    *experts, rows, columns = shape
    grid = (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if values.numel() == math.prod(experts):
        return FP8Scales(values.view(*experts, 1, 1).expand(*experts, rows, 1))
    if values.shape in ((*experts, rows), (*experts, rows, 1)):
        return FP8Scales(values.view(*experts, rows, 1))
    # ModelOpt puts an axis of 1 after each of the grid's.
    if values.shape in (grid, (*grid[:-1], 1, grid[-1], 1)):
        return FP8Scales(values.view(grid), block)
    raise UsageError(
        f"{key} in {raw.folder} has shape {tuple(values.shape)}, but a weight of shape {tuple(shape)} needs one "
        f"scale, one for each row, or one for each block of {block[0]} by {block[1]}."
    )


def decode_fp8(raw: TensorReader, name: str, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    return read_fp8_codes(raw, name, shape).to(torch.float32) * read_fp8_scales(
        raw, name, shape, block
    ).spread(shape)
