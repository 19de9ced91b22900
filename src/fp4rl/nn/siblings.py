"""Projections that a serving engine fuses, such as q, k and v: one outer scale, and one quantized input."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.formats.outer_scale import outer_amax
from fp4rl.recipes import Operand


class Siblings:
    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = list(layers)
        self._last: tuple[weakref.ref[Tensor], object, Quantized] | None = None
        self._reads = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def amax(self, operand: Operand) -> Tensor | None:
        if not operand.has_outer_scale or operand.outer != "tensor":
            return None
        return torch.cat([outer_amax(layer.weight.detach(), "tensor") for layer in self.layers]).amax(
            0, keepdim=True
        )

    def quantized(self, source: Tensor, form: object, quantize: Callable[[], Quantized]) -> Quantized:
        """The first sibling to see `source` quantizes it. The result is dropped once all have read it."""
        key = (form, None if source.is_inference() else source._version)
        if self._last is None or self._last[0]() is not source or self._last[1] != key:
            self._last, self._reads = (weakref.ref(source), key, quantize()), 0
        result = self._last[2]
        self._reads += 1
        if self._reads == len(self.layers):
            self._last = None
        return result
