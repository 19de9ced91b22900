"""Further decoders over the frozen base of a model with adapters."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.backends import Backend, Quantized
from fp4rl.errors import UsageError
from fp4rl.models.files.carried import Carried
from fp4rl.models.files.checkpoint import read_weights
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameter, refuse_unused_tensors
from fp4rl.models.network.decoder import Decoder, WeightStorage
from fp4rl.nn import QuantizedLayer
from fp4rl.nn.store import WeightStore
from fp4rl.recipes import RecipeLike


def base_folder(model: Decoder) -> Path:
    if model.base is None:
        raise UsageError(
            "the frozen weights cannot be read again, because they were not loaded from a folder."
        )
    return model.base.folder


def bare_base(model: Decoder, backend: Backend | None = None) -> Decoder:
    """The model without its adapters. It reads the very same weights, and so takes no memory.

    Another `backend` must hold weights in the same form, as one does that differs only in exact mode.
    """
    bare = Decoder(model.config, model.recipe, model.device, backend or model.backend)
    bare.requires_grad_(False).load_state_dict(model.base_parameters(), assign=True)
    for (_, ours), (_, theirs) in zip(model.quantized_layers(), bare.quantized_layers(), strict=True):
        theirs.store = ours.store if backend is None else replace(ours.store, backend_choice=backend)
    bare.set_key_means(model.key_means)
    bare.carried = model.carried
    return bare


def in_other_precision(
    model: Decoder, recipe: RecipeLike, backend: Backend | None = None, storage: WeightStorage = "auto"
) -> Decoder:
    """Decoder.twin(), or for a model with adapters its base read again, under the same adapters."""
    if model.lora is None:
        return model.twin(recipe, backend, storage)
    other = Decoder(model.config, recipe, model.device, backend or model.backend)
    other.set_adapters(model.lora, model.adapters())
    other.calibrate_like(model)
    other.base = model.base
    read_weights(base_folder(model), other, False, storage)
    return other


@dataclass(eq=False, kw_only=True)
class _StreamedStore(WeightStore):
    fetch: Callable[[], Tensor]

    def read(self, master: Tensor) -> Quantized:
        return self.buffers or Quantized(self.fetch())


def streamed_bf16(folder: Path, empty: Decoder, lender: Decoder | None = None) -> Decoder:
    """Fills an empty BF16 decoder, except for its projections: each product reads its weight from `folder`.

    A `lender` that was loaded from there shares its embedding and head.
    """
    reader = open_weights(folder)
    projections = empty.projections()
    refuse_unused_tensors(reader, empty)
    empty.carried = Carried.read(reader)
    lent = dict(lender.quantized_layers()) if lender else {}
    empty.requires_grad_(False)
    for name in list(empty.base_parameters()):
        owner = name.removesuffix(".weight")
        if layer := projections.get(owner):
            fetch = functools.partial(read_parameter, reader, empty, name, dtype=torch.bfloat16)
            layer.store = _StreamedStore(layer.recipe, empty.backend, fetch=fetch)
        elif owner in lent:
            empty.get_submodule(owner).store = lent[owner].store  # type: ignore[assignment]
        else:
            empty.set_parameter(name, read_parameter(reader, empty, name), trainable=False)
    return empty


@contextlib.contextmanager
def resident(block: torch.nn.Module) -> Iterator[None]:
    """Holds the weights of a streamed decoder's block, so that many passes read them once."""
    layers = [layer for layer in block.modules() if isinstance(layer, QuantizedLayer)]
    streamed = [layer for layer in layers if isinstance(layer.store, _StreamedStore)]
    for layer in streamed:
        layer.store.hold(layer.quantized_weight())
    try:
        yield
    finally:
        for layer in streamed:
            layer.store.hold(None)
