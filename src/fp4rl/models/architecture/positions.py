"""How many positions of a model can be used.

Attention is always full, and a position's angles are fixed. A model that departs from that in long sequences is
bounded to the positions where it does not.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fp4rl.errors import UsageError, require_choice
from fp4rl.models.architecture.config_values import size
from fp4rl.models.architecture.families import Family
from fp4rl.models.architecture.rope_settings import ORIGINAL, Rope

_WINDOW = "its sliding_window would hide earlier tokens from later ones, and fp4rl attends to all"
_LONGROPE = (
    "longrope changes every token's angles once a sequence is longer, and a token may depend on its prefix alone. "
    "To use the long angles throughout, copy long_factor over short_factor in config.json"
)


class Positions(NamedTuple):
    usable: int
    bound: str = ""
    """Why they are fewer than the file states, if they are."""


def _has_window(source: Mapping[str, Any], family: Family) -> bool:
    stated = source.get("layer_types") or []
    kinds = stated if isinstance(stated, list) else [stated]
    for kind in kinds:
        known = ["full_attention", *(["sliding_attention"] if family.windowed else [])]
        require_choice("an entry of the model's layer_types", kind, known)
    if family.windowed:
        return source.get("sliding_window") is not None
    if not kinds and source.get("use_sliding_window") and source.get("sliding_window", 1):
        raise UsageError("the model has use_sliding_window = true, but only full attention is supported.")
    return False


def usable_positions(source: Mapping[str, Any], family: Family, rope: Rope, stated: int) -> Positions:
    if rope["rope_type"] == "yarn":
        # Those who add YaRN to a file seldom raise its max_position_embeddings.
        stated = max(stated, int(rope["factor"] * rope[ORIGINAL]))
    bounds = [(size(source, "sliding_window"), _WINDOW)] if _has_window(source, family) else []
    if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
        bounds.append((rope[ORIGINAL], _LONGROPE))
    usable, reason = min([(stated, ""), *bounds])
    return Positions(
        usable, reason and f"Only {usable} of the model's {stated} positions are used: {reason}."
    )
