"""The last bits of an export's outer scales, which the dialects' own spellings round away.

A number cannot always be recovered from its FP32 reciprocal, and one changed bit moves log-probs as far as another
kernel would. Only fp4rl reads this file.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require
from fp4rl.models.tensor_files import read_json, write_json

SCALES_FILE = "fp4rl_scales.json"
_VERSION = 1
# A few FP32 roundings.
_LAST_BITS = 1e-6


def write_exact_scales(folder: Path, scales: Mapping[str, Tensor]) -> None:
    """By the checkpoint's name for each: a weight's multiplier, or an input's maximum."""
    listed = {name: scale.flatten().tolist() for name, scale in scales.items()}
    write_json(folder / SCALES_FILE, {"format_version": _VERSION, "scales": listed})


class ExactScales:
    def __init__(self, folder: Path) -> None:
        self._path = folder / SCALES_FILE
        stored = read_json(self._path) if self._path.exists() else {"format_version": _VERSION, "scales": {}}
        version, self._scales = stored.get("format_version"), stored.get("scales")
        require(version == _VERSION, f"the format_version of {self._path}", version, "be 1. Upgrade fp4rl")

    def refine(self, name: str, rounded: Tensor) -> Tensor:
        """A scale that another program has since changed in the checkpoint stays as that program left it."""
        try:
            listed = self._scales.get(name)  # type: ignore[union-attr]
            exact = rounded if listed is None else torch.tensor(listed, dtype=rounded.dtype).view_as(rounded)
        except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(f"{self._path} is damaged at {name}. Delete it, or export again.") from None
        return exact.where(exact.isclose(rounded, rtol=_LAST_BITS, atol=0), rounded)
