"""Ordinary forward hooks on a decoder's projections."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fp4rl.backends import Dispatch
from fp4rl.models.network.decoder import Decoder
from fp4rl.nn import QuantizedLayer

Observer = Callable[[str, QuantizedLayer, Tensor, Dispatch | None, Tensor], None]
"""Takes a projection's name, the layer, its unquantized input, its tokens' experts if any, and its output."""


@contextlib.contextmanager
def observing_projections(model: Decoder, observe: Observer) -> Iterator[None]:
    def hook(name: str, layer: QuantizedLayer, arguments: tuple[Any, ...], output: Tensor) -> None:
        dispatch = arguments[1] if len(arguments) > 1 else None
        observe(name, layer, arguments[0].detach(), dispatch, output)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.projections().items():
            hooks.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        yield
