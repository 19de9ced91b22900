"""The tables of rotary angles that learner and sampler both read, and the order of channels that they assume."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.models.architecture.rope_settings import ORIGINAL, Rope
from fp4rl.models.architecture.specs import AttentionSpec

# The rows that pad a packed batch count their own positions.
_PADDING_ROWS = 128


class RotaryTables(NamedTuple):
    """FP32 [positions, heads.dim / 2]. Pairs that do not rotate have 1 and 0."""

    cos: Tensor
    sin: Tensor


def _yarn_kept(rope: Rope, channels: int) -> Tensor:
    """After YaRN (arXiv 2309.00071): a ramp over the pairs, between two counts of turns in the original context."""

    def pair_with(turns: float) -> float:
        return channels / 2 * math.log(rope[ORIGINAL] / (2 * math.pi * turns), rope["rope_theta"])

    fast = pair_with(rope.get("beta_fast", 32))
    slow = pair_with(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    first = max(fast, 0)
    last = min(slow, channels - 1)
    pairs = torch.arange(channels // 2, dtype=torch.float32, device="cpu")
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def _frequencies(rope: Rope, channels: int) -> Tensor:
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** exponents
    match rope["rope_type"]:
        case "linear":
            return frequencies / rope["factor"]
        case "longrope":
            return frequencies / frequencies.new_tensor(rope["short_factor"])
        case "yarn":
            kept = _yarn_kept(rope, channels)
        case "llama3":
            # Llama 3 slows the channels that turn few times in the original context, and blends those in between.
            turns = rope[ORIGINAL] * frequencies / (2 * math.pi)
            low = rope["low_freq_factor"]
            kept = ((turns - low) / (rope["high_freq_factor"] - low)).clamp(0, 1)
        case _:
            # Dynamic scaling starts only beyond max_position_embeddings.
            return frequencies
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]


def rotary_tables(spec: AttentionSpec, positions: int, device: torch.device) -> RotaryTables:
    """A layer that does not rotate at all has a single row."""
    pairs = spec.heads.dim // 2
    if spec.rotary is None:
        ones = torch.ones(1, pairs, dtype=torch.float32, device=device)
        return RotaryTables(ones, torch.zeros_like(ones))
    rows = torch.arange(max(positions, _PADDING_ROWS), dtype=torch.float32, device="cpu")
    angles = torch.outer(rows, _frequencies(spec.rotary.settings, spec.rotary.channels))
    still = (0, pairs - angles.shape[1])
    cos = F.pad(angles.cos().mul_(spec.rotary.amplitude), still, value=1.0)
    sin = F.pad(angles.sin().mul_(spec.rotary.amplitude), still)
    return RotaryTables(cos.to(device), sin.to(device))


class HeadSpacing:
    """Lays out heads that rotate only in part, or whose size no kernel takes, so that the ordinary kernels serve them.

    Kernels pair channel i of a head with channel i + dim / 2. So each half starts with its rotated channels, goes on
    with half of the others, and ends in zeros. Neither the order nor the zeros change a dot product. Activations are
    moved and weights are not, which leaves files, adapters and quantized codes as other programs have them.
    """

    def __init__(self, spec: AttentionSpec) -> None:
        channels = spec.head_dim if spec.rotary is None else spec.rotary.channels
        self._rotated = channels // 2
        self._still = (spec.head_dim - channels) // 2
        self._zeros = (spec.heads.dim - spec.head_dim) // 2

    def spread(self, qkv: Tensor) -> Tensor:
        """[tokens, heads * head_dim] to [tokens, heads * heads.dim]."""
        if not (self._still or self._zeros):
            return qkv
        sizes = [self._rotated, self._rotated, self._still, self._still]
        low, high, first, second = qkv.unflatten(1, (-1, sum(sizes))).split(sizes, 2)
        zeros = low.new_zeros(*low.shape[:2], self._zeros)
        return torch.cat([low, first, zeros, high, second, zeros], 2).flatten(1)

    def gather(self, attended: Tensor) -> Tensor:
        """The inverse, for attention's output."""
        if not (self._still or self._zeros):
            return attended
        sizes = [self._rotated, self._still, self._zeros] * 2
        low, first, _, high, second, _ = attended.unflatten(1, (-1, sum(sizes))).split(sizes, 2)
        return torch.cat([low, high, first, second], 2).flatten(1)
