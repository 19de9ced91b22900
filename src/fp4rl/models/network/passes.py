"""What a forward pass hands to every layer."""

import functools
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fp4rl.backends import DecodeBatch, PackedLayout, PagedCache, StatePlan
from fp4rl.backends.states import decoding_plan, prefill_plan

Recompute = Literal["none", "mlp", "layers"]
"""What the backward pass makes again instead of keeping: nothing, each dense MLP's widest tensor, or all."""

_LONGEST_ATTENDED_RUN = 8
"""Attention's kernels are made for runs of drafts."""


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
    """In decoding it has a page table for each of the cache's pools: [pools, sequences, pages]."""
    cache: PagedCache | None = None
    slots: Tensor | None = None
    """[pools, tokens]: where in the cache each token goes."""
    settled_limits: Tensor | None = None
    """[sequences], if rows of decoding may be taken back. backends/states.py says what they do."""
    routes: Routes = field(default_factory=Routes)
    recompute: Recompute = "none"
    middle_stream: Tensor | None = None
    """A decoding pass leaves the residual stream of the middle layer here, for the drafter."""
    _batches: dict[int, DecodeBatch] = field(default_factory=dict)
    _plans: dict[int, StatePlan] = field(default_factory=dict)

    @functools.cached_property
    def zero_positions(self) -> Tensor:
        """For the layers that do not rotate."""
        return torch.zeros_like(self.batch.positions)

    def attention_batch(self, pool: int) -> DecodeBatch:
        assert isinstance(self.batch, DecodeBatch)
        if pool not in self._batches:
            batch = self.batch._replace(page_table=self.batch.page_table[pool])
            self._batches[pool] = batch if batch.longest_run <= _LONGEST_ATTENDED_RUN else batch.row_by_row()
        return self._batches[pool]

    def state_plan(self, pool: int) -> StatePlan:
        assert self.slots is not None
        if pool not in self._plans:
            if isinstance(self.batch, PackedLayout):
                self._plans[pool] = prefill_plan(self.batch, self.slots[pool])
            else:
                self._plans[pool] = decoding_plan(self.batch, self.slots[pool], self.settled_limits)
        return self._plans[pool]
