"""Layers that compute in a recipe's precision."""

from fp4rl.nn.activation import Activation
from fp4rl.nn.conversion import convert
from fp4rl.nn.coverage import Coverage, coverage
from fp4rl.nn.grouped import GroupedLinear
from fp4rl.nn.linear import Linear, NormLinear, SwiGLULinear
from fp4rl.nn.weight import QuantizedLayer, sync_weights

__all__ = [
    "Activation",
    "Coverage",
    "GroupedLinear",
    "Linear",
    "NormLinear",
    "QuantizedLayer",
    "SwiGLULinear",
    "convert",
    "coverage",
    "sync_weights",
]
