"""Reinforcement learning of language models in NVFP4."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fp4rl.nn import GroupedLinear, Linear, NormLinear, SwiGLULinear, convert

__version__ = "0.1.0"
__all__ = ["GroupedLinear", "Linear", "NormLinear", "SwiGLULinear", "convert"]


def __getattr__(name: str) -> Any:
    """Loads torch only on first use, so that the command line and the grader start quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fp4rl import nn

    return getattr(nn, name)
