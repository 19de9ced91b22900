"""What a forward pass hands to every layer."""

import functools
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fp4rl.backends import DecodeBatch, PackedLayout, PagedCache

Recompute = Literal["none", "mlp", "layers"]
"""What the backward pass makes again instead of keeping: nothing, each dense MLP's widest tensor, or all."""


@dataclass
class Routes:
    """The experts of one pass, as int32 [tokens, top_k] for each expert layer, by layer index."""

    forced: dict[int, Tensor] = field(default_factory=dict)
    chosen: dict[int, Tensor] = field(default_factory=dict)

    def stacked(self) -> Tensor:
        """[tokens, expert layers, top_k]."""
        return torch.stack([self.chosen[layer] for layer in sorted(self.chosen)], dim=1)


@dataclass
class Pass:
    """One forward pass: over packed sequences, or one of decoding."""

    batch: PackedLayout | DecodeBatch
    cache: PagedCache | None = None
    slots: Tensor | None = None
    """Where in the cache each token's keys and values go."""
    routes: Routes = field(default_factory=Routes)
    recompute: Recompute = "none"
    middle_stream: Tensor | None = None
    """A decoding pass leaves the residual stream of the middle layer here, for the drafter."""

    @functools.cached_property
    def zero_positions(self) -> Tensor:
        """For the layers that do not rotate."""
        return torch.zeros_like(self.batch.positions)
