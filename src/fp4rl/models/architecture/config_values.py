"""Checked numbers from a config.json. A null counts as left out."""

import math
from collections.abc import Mapping
from typing import Any

from fp4rl.errors import require

MOST_SIZE = 1 << 24


def setting(source: Mapping[str, Any], key: str, default: Any) -> Any:
    return default if source.get(key) is None else source[key]


def size(source: Mapping[str, Any], key: str, default: int | None = None, most: int = MOST_SIZE) -> int:
    value: int = setting(source, key, default)
    is_size = type(value) is int and 0 < value <= most
    require(is_size, f"the model's {key}", value, f"be a positive integer up to {most}")
    return value


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def positive(source: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = setting(source, key, default)
    require(is_positive(value), f"the model's {key}", value, "be a positive number")
    return float(value)
