"""Heads that rotate only in part, or whose size no kernel takes, laid out so that the ordinary kernels serve them.

Kernels pair channel i of a head with channel i + dim / 2. So each half starts with its rotated channels, goes on with
half of the others, and ends in zeros. Neither the order nor the zeros change a dot product. Activations are moved and
weights are not, which leaves files, adapters and quantized codes as other programs have them.
"""

import torch
from torch import Tensor

from fp4rl.models.architecture.config import ModelConfig


class HeadSpacing:
    def __init__(self, config: ModelConfig) -> None:
        self._rotated = config.rotated_channels // 2
        self._still = config.head_dim // 2 - self._rotated
        self._zeros = config.head_padding // 2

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
