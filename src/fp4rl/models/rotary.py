"""The table of rotary angles that learner and sampler both read."""

import math

import torch
from torch import Tensor

from fp4rl.models.config import ModelConfig

# The rows that pad a packed batch count their own positions.
_PADDING_ROWS = 128


def _frequencies(config: ModelConfig) -> Tensor:
    rope, dim = config.rope, config.heads.dim
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (
        torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
    )
    if rope["rope_type"] != "llama3":
        return frequencies
    # Llama 3 slows the channels that turn few times in the original context, and blends those in between.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(
        0, 1
    )
    return kept * frequencies + (1 - kept) * frequencies / rope["factor"]


def rotary_tables(config: ModelConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """FP32 cos and sin, [max_positions, head_dim / 2]."""
    positions = torch.arange(max(config.max_positions, _PADDING_ROWS), dtype=torch.float32, device="cpu")
    angles = torch.outer(positions, _frequencies(config))
    return angles.cos().to(device), angles.sin().to(device)
