"""Looking at a decoder's operations as they run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Dispatch, Norm, Quantized
from fp4rl.models.decoder import Decoder
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Operand


class Watcher:
    """Stands in for a model's backend while attached. Subclasses override the operations that they want to see."""

    def __init__(self, model: Decoder) -> None:
        self.model, self.inner = model, model.backend
        self._layers = {id(layer.synced): (name, layer) for name, layer in model.quantized_layers()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def layer_of(self, weight: Quantized) -> tuple[str, QuantizedLayer]:
        return self._layers[id(weight)]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """A CUDA graph's replay calls no backend, so sample with graphs=False to see decoding."""
        places = [
            (module, attribute)
            for module in self.model.modules()
            for attribute in ("backend", "backend_choice")
            if getattr(module, attribute, None) is self.inner
        ]
        for module, attribute in places:
            setattr(module, attribute, self)
        try:
            yield
        finally:
            for module, attribute in places:
                setattr(module, attribute, self.inner)


InputObserver = Callable[[str, QuantizedLayer, Tensor, Dispatch | None], None]
"""Takes a projection's name, the layer, its unquantized input, and its tokens' experts if it has any."""


class InputWatcher(Watcher):
    """Shows each projection's input before quantization, which fused kernels otherwise never write."""

    def __init__(self, model: Decoder, observe: InputObserver) -> None:
        super().__init__(model)
        self._observe = observe
        self._original: Tensor | None = None

    def quantize(self, x: Tensor, operand: Operand, **options: Any) -> Quantized:
        self._original = x
        return self.inner.quantize(x, operand, **options)

    def norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor, Tensor | None]:
        quantized, stream, self._original = self.inner.norm(x, residual, norm, operand, pack, True)
        return quantized, stream, self._original

    def swiglu(
        self, gate_up: Tensor, operand: Operand, pack: bool, keep: bool
    ) -> tuple[Quantized, Tensor | None]:
        quantized, self._original = self.inner.swiglu(gate_up, operand, pack, True)
        return quantized, self._original

    def matmul(
        self,
        x: Quantized,
        weight: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None,
        dispatch: Dispatch | None,
    ) -> Tensor:
        name, layer = self.layer_of(weight)
        if name.endswith("_proj"):
            assert self._original is not None
            self._observe(name, layer, self._original.detach(), dispatch)
        return self.inner.matmul(x, weight, dtype, bias, dispatch)
