"""The table of rotary angles that learner and sampler both read."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends import RotaryInputs
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.architecture.rope_settings import ORIGINAL, Rope

# The rows that pad a packed batch count their own positions.
_PADDING_ROWS = 128


def _yarn_kept(rope: Rope, channels: int) -> Tensor:
    """After YaRN (arXiv 2309.00071): a ramp over the pairs, between two counts of turns in the original context."""
    fast, slow = (
        channels / 2 * math.log(rope[ORIGINAL] / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, channels - 1)
    pairs = torch.arange(channels // 2, dtype=torch.float32, device="cpu")
    return 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


def _frequencies(rope: Rope, channels: int) -> Tensor:
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (
        torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    )
    match rope["rope_type"]:
        case "linear":
            return frequencies / rope["factor"]
        case "longrope":
            return frequencies / frequencies.new_tensor(rope["short_factor"])
        case "yarn":
            kept = _yarn_kept(rope, channels)
        case "llama3":
            # Llama 3 slows the channels that turn few times in the original context, and blends those in between.
            turns, low = rope[ORIGINAL] * frequencies / (2 * math.pi), rope["low_freq_factor"]
            kept = ((turns - low) / (rope["high_freq_factor"] - low)).clamp(0, 1)
        case _:
            # Dynamic scaling starts only beyond max_position_embeddings.
            return frequencies
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]


def _amplitude(config: ModelConfig) -> float:
    """What the rotated channels of queries and keys are multiplied by."""
    rope = config.rope
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "yarn":
        growth = 0.1 * math.log(rope["factor"])
        if "mscale" in rope and "mscale_all_dim" in rope:
            return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
        return 1 + growth
    if rope["rope_type"] == "longrope":
        stated = config.source.get("max_position_embeddings") or config.family.default_positions
        stretch = max(rope.get("factor", stated / rope[ORIGINAL]), 1)
        return math.sqrt(1 + math.log(stretch, rope[ORIGINAL]))
    return 1.0


def rotary_tables(config: ModelConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """FP32 cos and sin, [max_positions, heads.dim / 2]. Pairs that do not rotate have 1 and 0.

    If some layers do not rotate at all, one more row holds just those.
    """
    positions = torch.arange(max(config.max_positions, _PADDING_ROWS), dtype=torch.float32, device="cpu")
    angles = torch.outer(positions, _frequencies(config.rope, config.rotated_channels))
    still = (0, config.heads.dim // 2 - angles.shape[1], 0, int(bool(config.unrotated_layers)))
    cos, sin = (table.mul_(_amplitude(config)) for table in (angles.cos(), angles.sin()))
    return F.pad(cos, still, value=1.0).to(device), F.pad(sin, still).to(device)


def unrotated(rotation: RotaryInputs) -> RotaryInputs:
    """Every token reads the tables' last row. The first will not do, since YaRN scales it."""
    return rotation._replace(positions=torch.full_like(rotation.positions, len(rotation.cos) - 1))
