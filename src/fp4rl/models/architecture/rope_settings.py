"""A config.json's rotary settings, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.models.architecture.config_values import MOST_SIZE, is_positive, positive, setting, size
from fp4rl.models.architecture.families import Family

Rope = Mapping[str, Any]
"""Checked, under transformers' keys, with rope_type and rope_theta always among them."""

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


def rotated_channels(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.get(SHARE, 1))


def read_rope(source: Mapping[str, Any], family: Family, head_dim: int, positions: int) -> Rope:
    stated = _stated(source)
    kind = stated.get("rope_type", stated.get("type", "default"))
    kind = "longrope" if kind in family.longrope_names else kind
    require_choice("the model's rope_type", kind, _REQUIRED)
    theta = positive(stated, "rope_theta", positive(source, "rope_theta", 10000.0))
    if kind not in ("default", "llama3"):
        _refuse_hidden_theta(source, theta)
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": theta} | _share(source, family, head_dim)
    # transformers takes a zero for a setting that is left out.
    keys = [*_REQUIRED[kind], *(key for key in _OPTIONAL.get(kind, ()) if stated.get(key))]
    rope |= {key: positive(stated, key) for key in keys}
    if kind in ("yarn", "longrope"):
        rope[ORIGINAL] = size(source, ORIGINAL, setting(stated, ORIGINAL, positions))
        require(rope[ORIGINAL] > 1, f"the model's {ORIGINAL}", rope[ORIGINAL], "be above 1")
    if kind == "yarn":
        require(theta > 1, "the model's rope_theta", theta, "be above 1")
        factor = positive(stated, "factor", positions / rope[ORIGINAL] if "factor" in stated else None)
        most = MOST_SIZE // rope[ORIGINAL]
        require(1 <= factor <= most, "the factor of the model's YaRN", factor, f"be from 1 to {most}")
        rope |= {"factor": factor} | ({} if stated.get("truncate", True) else {"truncate": False})
    if kind == "longrope":
        pairs = rotated_channels(rope, head_dim) // 2
        rope |= {key: _factors(stated, key, pairs) for key in ("short_factor", "long_factor")}
    return rope


def _refuse_hidden_theta(source: Mapping[str, Any], theta: float) -> None:
    """It happens when rope_scaling is added, as model cards say, to a file that transformers 5 wrote."""
    hidden = source.get("rope_parameters")
    if isinstance(hidden, Mapping) and setting(hidden, "rope_theta", theta) != theta:
        raise UsageError(
            f"the model's rope_scaling replaces its rope_parameters, so transformers would take {theta:g} for "
            f"the rope_theta of {hidden['rope_theta']} in them. Move the scaling into rope_parameters."
        )


def _share(source: Mapping[str, Any], family: Family, head_dim: int) -> dict[str, Any]:
    share, field = setting(_stated(source), SHARE, setting(source, SHARE, 1)), f"the model's {SHARE}"
    if share == 1:
        return {}
    require(family.respaced_heads, field, share, f"be 1 in a {source['model_type']} model")
    channels = int(head_dim * share) if is_positive(share) and share < 1 else 0
    require(channels > 0 and channels % 2 == 0, field, share, f"choose an even part of {head_dim} channels")
    return {SHARE: share}


def _factors(stated: Mapping[str, Any], key: str, pairs: int) -> list[float]:
    factors = stated.get(key)
    if not (isinstance(factors, list) and len(factors) == pairs and all(map(is_positive, factors))):
        raise UsageError(f"the model's {key} must list {pairs} positive numbers, one for each rotated pair.")
    return [float(factor) for factor in factors]


def older_rope_spellings(rope: Rope, source: Mapping[str, Any], family: Family) -> dict[str, Any]:
    kind, stated = rope["rope_type"], _stated(source)
    outside = ["rope_theta", SHARE, *([ORIGINAL] if kind == "longrope" else [])]
    spellings = {key: rope[key] for key in outside if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in outside}
    if kind == "llama3":
        scaling |= {key: stated[key] for key in _REQUIRED[kind]}
    if family.longrope_names:
        # Phi-3 in transformers 4 refuses any other name for it.
        scaling["type"] = scaling.pop("rope_type")
    return spellings | ({} if kind == "default" else {"rope_scaling": scaling})
