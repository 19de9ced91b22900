"""Reinforcement learning of language models in NVFP4."""

import importlib
from typing import TYPE_CHECKING, Any

from fp4rl.version import __version__ as __version__

if TYPE_CHECKING:
    from fp4rl.nn import GroupedLinear, Linear, NormLinear, SwiGLULinear, convert
    from fp4rl.policy import Policy
    from fp4rl.response import Response

__all__ = ["GroupedLinear", "Linear", "NormLinear", "Policy", "Response", "SwiGLULinear", "convert"]
_MODULES = dict.fromkeys(__all__, "fp4rl.nn") | {"Policy": "fp4rl.policy", "Response": "fp4rl.response"}


def __getattr__(name: str) -> Any:
    """Loads torch only on first use, so that the command line and the grader start quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
