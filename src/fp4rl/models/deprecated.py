"""Released names that the package no longer uses. Hooks and Decoder.using() replace the watchers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from fp4rl.backends import Dispatch, Quantized
from fp4rl.models.decoder import PACKED_BYTES, Decoder, WeightStorage  # noqa: F401
from fp4rl.models.hooks import observing_projections
from fp4rl.nn import QuantizedLayer

InputObserver = Callable[[str, QuantizedLayer, Tensor, Dispatch | None], None]


def choose_storage(model: Decoder, storage: WeightStorage, trainable: bool, ranks: int = 1) -> None:
    model.choose_storage(storage, trainable, ranks)


class Watcher:
    def __init__(self, model: Decoder) -> None:
        self.model, self.inner = model, model.backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def layer_of(self, weight: Quantized) -> tuple[str, QuantizedLayer]:
        return next(named for named in self.model.quantized_layers() if named[1].synced is weight)

    def attached(self) -> AbstractContextManager[None]:
        return self.model.using(self)


class InputWatcher(Watcher):
    def __init__(self, model: Decoder, observe: InputObserver) -> None:
        super().__init__(model)
        self._observe = observe

    def attached(self) -> AbstractContextManager[None]:
        return observing_projections(self.model, lambda *seen: self._observe(*seen[:4]))
