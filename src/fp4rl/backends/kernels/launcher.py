"""A shorter way from Python to a compiled Triton kernel.

A layer's update launches about thirty kernels, and Triton's own dispatch takes longer than many of them run.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_MOST_ENTRIES = 4096


def _signature(argument: Any) -> Any:
    """At least everything about an argument that Triton specializes on."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() & 15
    if isinstance(argument, tuple):
        return tuple(map(_signature, argument))
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, *argument.block_shape
    return argument


class Launcher:
    """Wraps a jitted kernel, and is launched as one: kernel[grid](*arguments, **options)."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._is_constant = [parameter.is_constexpr for parameter in getattr(kernel, "params", ())]
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return functools.partial(self._launch, grid) if torch.cuda.is_initialized() else self.kernel[grid]

    def _launch(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        device = torch._C._cuda_getDevice()
        pairs = zip(arguments, self._is_constant, strict=False)
        signature = [argument if constant else _signature(argument) for argument, constant in pairs]
        key = (device, *signature, *options.items())
        if known := self._compiled.get(key):
            known[0][(*grid, 1, 1)](*arguments, *known[1], stream=torch._C._cuda_getCurrentRawStream(device))
            return
        if len(self._compiled) >= _MOST_ENTRIES:
            self._compiled.clear()
        by_name = [options[name] for name in self.kernel.arg_names[len(arguments) :]]
        if compiled := self.kernel[grid](*arguments, **options):
            self._compiled[key] = compiled, by_name
