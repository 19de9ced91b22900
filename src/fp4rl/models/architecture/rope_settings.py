"""A config.json's rotary settings, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models.architecture.config_values import MOST_SIZE, is_positive, positive, setting, size
from fp4rl.models.architecture.specs import RotarySpec

Rope = Mapping[str, Any]
"""The settings of a RotarySpec."""

ORIGINAL = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": (),
    "longrope": (),
}
_OPTIONAL = {
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "longrope": ("factor", "attention_factor"),
}


def _stated(source: Mapping[str, Any]) -> Mapping[str, Any]:
    stated = source.get("rope_scaling") or source.get("rope_parameters") or {}
    is_flat = isinstance(stated, Mapping) and not any(isinstance(part, Mapping) for part in stated.values())
    require(is_flat, "the model's rope_parameters", stated, "be one mapping for all layers")
    return stated


def read_rotary(
    source: Mapping[str, Any],
    head_dim: int,
    positions: int,
    *,
    may_be_partial: bool = False,
    longrope_names: tuple[str, ...] = (),
) -> RotarySpec:
    """`positions` are those that the file states. `longrope_names` are what older files call longrope."""
    stated = _stated(source)
    kind = stated.get("rope_type", stated.get("type", "default"))
    if kind in longrope_names:
        kind = "longrope"
    require_choice("the model's rope_type", kind, _REQUIRED)
    theta = positive(stated, "rope_theta", positive(source, "rope_theta", 10000.0))
    if kind not in ("default", "llama3"):
        _refuse_hidden_theta(source, theta)
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": theta}
    share = _rotated_share(source, head_dim, may_be_partial)
    if share != 1:
        rope[SHARE] = share
    channels = int(head_dim * share)
    for key in _REQUIRED[kind]:
        rope[key] = positive(stated, key)
    for key in _OPTIONAL.get(kind, ()):
        # transformers takes a zero for a setting that is left out.
        if stated.get(key):
            rope[key] = positive(stated, key)
    if kind in ("yarn", "longrope"):
        rope[ORIGINAL] = size(source, ORIGINAL, setting(stated, ORIGINAL, positions))
        require(rope[ORIGINAL] > 1, f"the model's {ORIGINAL}", rope[ORIGINAL], "be above 1")
    if kind == "yarn":
        require(theta > 1, "the model's rope_theta", theta, "be above 1")
        rope["factor"] = _yarn_factor(stated, positions, rope[ORIGINAL])
        if not stated.get("truncate", True):
            rope["truncate"] = False
    if kind == "longrope":
        for key in ("short_factor", "long_factor"):
            rope[key] = _factors(stated, key, channels // 2)
    return RotarySpec(rope, channels, _amplitude(rope, positions))


def _yarn_factor(stated: Mapping[str, Any], positions: int, original: int) -> float:
    # A null stands for the ratio of the two lengths, but the key must be there.
    default = positions / original if "factor" in stated else None
    factor = positive(stated, "factor", default)
    most = MOST_SIZE // original
    require(1 <= factor <= most, "the factor of the model's YaRN", factor, f"be from 1 to {most}")
    return factor


def _amplitude(rope: Rope, positions: int) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "yarn":
        growth = 0.1 * math.log(rope["factor"])
        if "mscale" in rope and "mscale_all_dim" in rope:
            return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
        return 1 + growth
    if rope["rope_type"] == "longrope":
        stretch = max(rope.get("factor", positions / rope[ORIGINAL]), 1)
        return math.sqrt(1 + math.log(stretch, rope[ORIGINAL]))
    return 1.0


def _refuse_hidden_theta(source: Mapping[str, Any], theta: float) -> None:
    """It happens when rope_scaling is added, as model cards say, to a file that transformers 5 wrote."""
    hidden = source.get("rope_parameters")
    if isinstance(hidden, Mapping) and setting(hidden, "rope_theta", theta) != theta:
        raise UsageError(
            f"the model's rope_scaling replaces its rope_parameters, so transformers would take {theta:g} for "
            f"the rope_theta of {hidden['rope_theta']} in them. Move the scaling into rope_parameters."
        )


def _rotated_share(source: Mapping[str, Any], head_dim: int, may_be_partial: bool) -> float:
    share: float = setting(_stated(source), SHARE, setting(source, SHARE, 1))
    if share == 1:
        return 1.0
    field = f"the model's {SHARE}"
    require(may_be_partial, field, share, f"be 1 in a {source['model_type']} model")
    channels = int(head_dim * share) if is_positive(share) and share < 1 else 0
    require(channels > 0 and channels % 2 == 0, field, share, f"choose an even part of {head_dim} channels")
    return share


def _factors(stated: Mapping[str, Any], key: str, pairs: int) -> list[float]:
    factors = stated.get(key)
    if not (isinstance(factors, list) and len(factors) == pairs and all(map(is_positive, factors))):
        raise UsageError(f"the model's {key} must list {pairs} positive numbers, one for each rotated pair.")
    return [float(factor) for factor in factors]


def older_rope_spellings(rope: Rope, source: Mapping[str, Any]) -> dict[str, Any]:
    kind = rope["rope_type"]
    outside = ["rope_theta", SHARE]
    if kind == "longrope":
        outside.append(ORIGINAL)
    spellings = {key: rope[key] for key in outside if key in rope}
    if kind == "default":
        return spellings
    scaling = {key: value for key, value in rope.items() if key not in outside}
    if kind == "llama3":
        # As they were typed, since transformers wants an integer among them.
        scaling |= {key: _stated(source)[key] for key in _REQUIRED[kind]}
    return spellings | {"rope_scaling": scaling}
