"""NVFP4: E2M1 elements, an E4M3 scale for each 16, and an FP32 outer scale."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.errors import UsageError, require_choice
from fp4rl.formats.calibrated_scales import choose_calibrated
from fp4rl.formats.elements import E4M3, FP32_MAX, pack_e2m1, round_e2m1, rounding_noise, unpack_e2m1
from fp4rl.formats.outer_scale import Outer, along_rows, check_input, outer_amax
from fp4rl.formats.scale_rules import BLOCK, SCALE_RULES, Scales

Block = Literal["1x16", "16x16"]

# Pieces of this many elements stay in a CPU's cache through the quantizer's many passes.
_CPU_PIECE = 1 << 18


@dataclass(frozen=True)
class NVFP4Tensor:
    codes: Tensor
    """uint8 [..., K/2]; the even column is the low nibble."""
    scales: Tensor
    """E4M3 [..., K/16], unswizzled. A 16x16 tile repeats its scale over its rows."""
    amax: Tensor
    """FP32 max |x|: [1], or one for each row."""
    peak: float = SCALE_RULES["nearest"].peak
    """The product of element and block scale that stands for `amax`."""

    def dequantize(self) -> Tensor:
        """FP32 [..., K]."""
        # Near FP32's limit the product would overflow. A power of two changes no other bit.
        amax = along_rows(self.amax, self.scales)
        shift = torch.where(amax > 2.0**100, 2.0**16, 1.0)
        factors = (self.scales.float() * (amax / shift)) * (1 / self.peak)
        values = times_block_scales(unpack_e2m1(self.codes), factors)
        return torch.where(values.isfinite(), (values * shift).clamp_(-FP32_MAX, FP32_MAX), values)


def times_block_scales(elements: Tensor, scales: Tensor) -> Tensor:
    """Multiply [..., K] by one scale [..., blocks] for each run of columns."""
    blocks = elements.unflatten(-1, (scales.shape[-1], elements.shape[-1] // scales.shape[-1]))
    return (blocks * scales.unsqueeze(-1)).flatten(-2)


def scale_bytes(scales: Tensor) -> Tensor:
    """FP32 block scales as E4M3. A NaN's sign differs between devices, so it is cleared."""
    return (scales.to(E4M3).view(torch.uint8) & 0x7F).view(E4M3)


def swizzle_scales(scales: Tensor) -> Tensor:
    """One-byte scales [R, C], zero-padded to 128 rows by 4 columns, as a flat run of 512-byte tiles."""
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    # A tile's row r goes to place r % 32, beside the three other rows that share that place.
    tiles = padded.view(padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(scales.dtype)


def encode_nvfp4(
    x: Tensor,
    amax: Tensor,
    block: Block,
    scales: Scales,
    seed: int | None = None,
    moments: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The elements [M, K] and block scales [M, K/16] of `x` [M, K], as FP32. `amax` is [1] or [M]."""
    rule, tiled = SCALE_RULES[scales], block == "16x16"
    rows, width = x.shape
    shape = torch.Size((rows, width // BLOCK, BLOCK))
    noise = None if seed is None else rounding_noise(shape, seed, x.device)

    def encode(part: slice) -> tuple[Tensor, Tensor]:
        blocks = x[part].float().contiguous().unflatten(1, shape[1:])
        outer = (amax if amax.numel() == 1 else amax[part]).view(-1, 1, 1)
        if moments is None:
            block_scales, divided = rule.choose(blocks, outer, rule.peak, tiled)
        else:
            block_scales, divided = choose_calibrated(blocks, outer, scales, tiled, moments.view(shape[1:]))
        return round_e2m1(divided, None if noise is None else noise[part]).flatten(1), block_scales[..., 0]

    piece = max(_CPU_PIECE // width // BLOCK, 1) * BLOCK
    if x.device.type != "cpu" or rows <= piece:
        return encode(slice(None))
    elements, block_scales = zip(*(encode(slice(i, i + piece)) for i in range(0, rows, piece)), strict=True)
    return torch.cat(elements), torch.cat(block_scales)


def quantize_nvfp4(
    x: Tensor,
    outer: Outer = "tensor",
    block: Block = "1x16",
    scales: Scales = "nearest",
    *,
    seed: int | None = None,
    amax: Tensor | None = None,
    moments: Tensor | None = None,
) -> NVFP4Tensor:
    """Quantize along the last dimension. `nearest` and `four_over_six` give Transformer Engine's bytes.

    With a `seed`, elements round stochastically. `amax` replaces the measured outer maximum, for tensors
    that must share one. A NaN or an infinity makes everything under its outer scale decode as non-finite.
    For a weight, `moments` [K] holds each input channel's mean square, and the block scales are chosen by it.
    """
    require_choice("outer", outer, get_args(Outer))
    require_choice("block", block, get_args(Block))
    require_choice("scales", scales, SCALE_RULES)
    check_input(x, BLOCK, "NVFP4")
    if block == "16x16":
        _check_tiles(x, outer)
    x = x.detach()
    amax = outer_amax(x, outer) if amax is None else _checked_amax(amax, x, outer)
    *leading, width = x.shape
    moments = None if moments is None else checked_moments(moments, (width,)).to(x.device)
    elements, block_scales = encode_nvfp4(x.reshape(-1, width), amax.flatten(), block, scales, seed, moments)
    codes = pack_e2m1(elements).view(*leading, width // 2)
    stored_scales = scale_bytes(block_scales).view(*leading, width // BLOCK)
    return NVFP4Tensor(codes, stored_scales, amax, SCALE_RULES[scales].peak)


def checked_moments(moments: Tensor, shape: tuple[int, ...], name: str = "moments") -> Tensor:
    """As contiguous FP32."""
    if moments.shape != shape:
        raise UsageError(f"{name} has shape {tuple(moments.shape)}, but its weight needs {tuple(shape)}.")
    moments = moments.detach().float().contiguous()
    if not (moments.isfinite() & (moments >= 0)).all():
        raise UsageError(f"{name} holds mean squares, but some are negative, NaN or infinite.")
    return moments


def _checked_amax(amax: Tensor, x: Tensor, outer: Outer) -> Tensor:
    shape = x.shape[:-1] if outer == "row" else torch.Size([1])
    if amax.numel() != shape.numel():
        raise UsageError(f"amax has {amax.numel()} values, but outer={outer!r} needs {shape.numel()}.")
    return amax.to(x.device, torch.float32).reshape(shape)


def _check_tiles(x: Tensor, outer: Outer) -> None:
    if outer != "tensor":
        raise UsageError("outer is 'row', but a 16x16 block spans rows. Use outer='tensor'.")
    if x.dim() < 2 or x.shape[-2] % BLOCK:
        raise UsageError(
            f"x has shape {tuple(x.shape)}, but 16x16 blocks need a multiple of 16 rows. Use block='1x16'."
        )
