"""Adding adapters to their base's weights, and measuring how much of the update the rounding leaves."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.errors import UsageError
from fp4rl.models import Decoder
from fp4rl.models.adapters.frozen import base_folder
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameter
from fp4rl.nn import QuantizedLayer

_MOST_NOISE = 1.0
# Weights that already lie on the grid round straight back, which loses the update without adding noise.
_LEAST_KEPT = 0.5


class Survival(NamedTuple):
    """Both are over the update's size, and None for an update of zero."""

    update_kept: float | None
    """The weights' change along the update."""
    update_noise: float | None
    """The size of the rest of their change."""


def _dot(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum(dtype=torch.float64))


class Merger:
    """Makes one merged weight at a time, and leaves the model as it is."""

    def __init__(self, model: Decoder, to_bf16: bool) -> None:
        self.model = model
        self.to_bf16 = to_bf16
        self._reader = open_weights(base_folder(model))

    @torch.no_grad()
    def weight_of(self, name: str, layer: QuantizedLayer) -> Quantized:
        held = layer.quantized_weight()
        if layer.low_rank is None:
            return Quantized(self.model.backend.dequantize(held)) if self.to_bf16 else held
        update = layer.low_rank.delta()
        if self.to_bf16:
            # The adapter was trained over the rounded base, so the original weights would give another model.
            return Quantized((self._decoded(held) + update).bfloat16())
        # A decoded weight lies on the grid, and would round straight back. An original may lie near an edge.
        original = read_parameter(self._reader, self.model, name)
        return layer.store.quantize(original + update, pack=True, amax=held.amax)

    def _decoded(self, weight: Quantized) -> Tensor:
        values = self.model.backend.expand(weight).float()
        return values if weight.scale is None else values * weight.scale.unsqueeze(-1)

    def _change(self, name: str, layer: QuantizedLayer) -> Tensor:
        before = self._decoded(layer.quantized_weight())
        if self.to_bf16:
            # What the base alone would be written as, so that its own rounding does not count.
            before = before.bfloat16().float()
        return self._decoded(self.weight_of(name, layer)) - before

    @torch.no_grad()
    def survival(self) -> Survival:
        """Merges every weight once, and keeps none."""
        update_squared = 0.0
        change_squared = 0.0
        along = 0.0
        for name, layer in self.model.quantized_layers():
            if layer.low_rank is None:
                continue
            update = layer.low_rank.delta()
            change = self._change(f"{name}.weight", layer)
            update_squared += _dot(update, update)
            change_squared += _dot(change, change)
            along += _dot(update, change)
        if not update_squared:
            return Survival(None, None)
        kept = along / update_squared
        noise_squared = max(change_squared / update_squared - kept**2, 0)
        return Survival(kept, noise_squared**0.5)


def refuse_lossy_merge(survival: Survival, form: str, to_bf16: bool) -> None:
    kept, noise = survival
    if kept is None or noise is None:
        return
    if kept >= _LEAST_KEPT and noise <= _MOST_NOISE:
        return
    if not to_bf16:
        cure = "Leave out --format to merge in BF16, or --merge to keep the adapter beside its base"
    elif form == "gguf":
        cure = "The update is finer than BF16. Leave out --merge and --format to keep the adapter beside its base"
    else:
        cure = "The update is finer than BF16. Leave out --merge to keep the adapter beside its base"
    raise UsageError(
        f"merging in {'BF16' if to_bf16 else 'four bits'} would keep {kept:.0%} of the adapter's update, and add "
        f"rounding noise of {noise:.2f} times its size, so nothing was written. {cure}. To merge all the same, add "
        "--allow-lossy-merge."
    )
