"""Adding adapters to their base's weights, and measuring how much of the update the rounding leaves."""

import torch

from fp4rl.backends import Quantized
from fp4rl.models import Decoder
from fp4rl.models.adapters.frozen import base_folder
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameter
from fp4rl.nn import QuantizedLayer


class Merger:
    """Makes one merged weight at a time, and leaves the model as it is."""

    def __init__(self, model: Decoder, to_bf16: bool) -> None:
        self.model, self.to_bf16, self._reader = model, to_bf16, open_weights(base_folder(model))
        self._sums = torch.zeros(3, dtype=torch.float64)
        """With u the update and c the weights' change: u·u, u·c and c·c."""

    @torch.no_grad()
    def weight_of(self, name: str, layer: QuantizedLayer) -> Quantized:
        held = layer.quantized_weight()
        if layer.low_rank is None:
            return held
        update, before = layer.low_rank.delta(), self._decoded(held)
        if self.to_bf16:
            # What the base alone would be written as, so that its own rounding does not count.
            merged, before = Quantized((before + update).bfloat16()), before.bfloat16().float()
        else:
            # A decoded weight lies on the grid, and would round straight back. An original may lie near an edge.
            original = read_parameter(self._reader, self.model, name)
            merged = layer.store.quantize(original + update, pack=True, amax=held.amax)
        change = self._decoded(merged) - before
        pairs = ((update, update), (update, change), (change, change))
        self._sums += torch.stack([(left * right).sum(dtype=torch.float64) for left, right in pairs]).cpu()
        return merged

    def _decoded(self, weight: Quantized) -> torch.Tensor:
        values = self.model.backend.expand(weight).float()
        return values if weight.scale is None else values * weight.scale.unsqueeze(-1)

    def survival(self) -> dict[str, float | None]:
        """The weights' change along the update, and the size of the rest of it, both over the update's size."""
        update, along, change = self._sums.tolist()
        if not update:
            return {"update_kept": None, "update_noise": None}
        return {
            "update_kept": along / update,
            "update_noise": (max(change - along**2 / update, 0) / update) ** 0.5,
        }
