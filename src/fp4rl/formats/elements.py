"""Rounding to the element types E2M1 and E4M3, and E2M1's packing."""

import functools

import torch
from torch import Tensor

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
FP32_MAX = torch.finfo(torch.float32).max

_EXPONENT_BITS = 0x7F800000
_ONE_BITS = 0x3F800000


def divide(numerator: Tensor | float, denominator: Tensor | float) -> Tensor:
    """A correctly rounded quotient. PyTorch multiplies by a reciprocal when one side is a Python number."""
    if not isinstance(numerator, Tensor):
        assert isinstance(denominator, Tensor)
        numerator = denominator.new_full((), numerator)
    elif not isinstance(denominator, Tensor):
        denominator = numerator.new_full((), denominator)
    return torch.div(numerator, denominator)


def to_e4m3(x: Tensor) -> Tensor:
    """Round to nearest even, saturating. Older torch versions turn an overflow into NaN."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def _binade(x: Tensor) -> Tensor:
    """The power of two at or below |x|, at least 1: twice the spacing of E2M1's values around x."""
    return (x.view(torch.int32) & _EXPONENT_BITS).clamp_(min=_ONE_BITS).view(torch.float32)


def round_e2m1(x: Tensor, noise: Tensor | None = None) -> Tensor:
    """The E2M1 value for each FP32 `x`, as FP32: the nearest with ties to even, or by `noise` in [0, 1).

    A negative value that rounds to zero gives -0.0, and -0.0 gives 0.0, as in Transformer Engine.
    """
    x = x.clamp(-E2M1_MAX, E2M1_MAX).add_(0.0)
    if noise is None:
        # Adding a number whose last place is the grid's spacing makes the FP32 adder do the rounding.
        shift = _binade(x).mul_(1.5 * 2**22)
        return (x + shift).sub_(shift).copysign_(x)
    spacing = _binade(x).mul_(0.5)
    steps = x.abs().div_(spacing)
    below = steps.floor()
    return below.add_(steps.sub_(below) > noise).mul_(spacing).copysign_(x)


def pack_e2m1(elements: Tensor) -> Tensor:
    """E2M1 values [..., K] to bytes [..., K/2], the even column in the low nibble. NaN packs as 0."""
    # Scaled by 2^-14, an E2M1 value's exponent and mantissa bits are bits 11..9 of its FP16 form.
    bits = (elements.nan_to_num(0.0) * 2.0**-14).half().contiguous().view(torch.int32)
    nibbles = ((bits >> 9) & 0x00070007) | ((bits >> 12) & 0x00080008)
    return (nibbles | (nibbles >> 12)).to(torch.uint8)


@functools.cache
def _pairs_by_byte(device: torch.device) -> Tensor:
    values = torch.tensor([*E2M1_MAGNITUDES, *(-m for m in E2M1_MAGNITUDES)], dtype=torch.float32)
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    return pairs.view(torch.int64).flatten().to(device)


def unpack_e2m1(codes: Tensor) -> Tensor:
    """Bytes [..., K/2] to FP32 values [..., K]."""
    pairs = _pairs_by_byte(codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(*codes.shape[:-1], codes.shape[-1] * 2)


def count_changed_codes(before: Tensor, after: Tensor) -> Tensor:
    """How many E2M1 codes differ between two packed tensors."""
    difference = before ^ after
    return torch.count_nonzero(difference & 0x0F) + torch.count_nonzero(difference & 0xF0)


def rounding_noise(shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    """Uniform numbers in [0, 1) from an integer hash of seed and position, so that devices agree."""
    low_bits = 0xFFFFFFFF
    state = torch.arange(shape.numel(), device=device)
    for key in (seed & low_bits, (seed >> 32) & low_bits, 0x9E3779B9):
        state = ((state ^ key) * 0x45D9F3B) & low_bits
        state ^= state >> 16
    return ((state >> 8).float() * 2.0**-24).view(shape)
