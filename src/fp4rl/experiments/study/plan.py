"""A study's file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require, require_choice, required
from fp4rl.recipes import get_recipe
from fp4rl.train import TrainConfig, WarmStartConfig
from fp4rl.train.settings_file import read_yaml, typed_settings

_KEYS = ("out", "seeds", "warmstart", "base", "arms", "quantize_after")
_SET_BY_THE_STUDY = ("out", "seed", "resume", "allow_changes", "model")


@dataclass(frozen=True)
class Plan:
    out: Path
    seeds: tuple[int, ...]
    arms: dict[str, TrainConfig]
    warm_start: WarmStartConfig | None
    quantize_after: str
    """The recipe that BF16 arms are also evaluated in."""


def _section(value: Any, where: str) -> Mapping[str, Any]:
    require(isinstance(value, Mapping | None), where, value, "hold settings as `name: value` lines")
    return value or {}


def _arm(name: Any, changes: Any, base: dict[str, Any], path: str) -> TrainConfig:
    is_plain = isinstance(name, str) and re.fullmatch(r"\w[\w.+-]{0,80}", name, re.ASCII)
    require(
        bool(is_plain), "an arm's name", name, "be letters, digits and . + - _ alone, as it names a folder"
    )
    settings = typed_settings(TrainConfig, _section(changes, f"arm {name}"), f"{path}, arm {name},")
    for field in _SET_BY_THE_STUDY:
        require(field not in settings, f"{field} of arm {name}", settings.get(field), "be left to the study")
    try:
        return TrainConfig(**base | settings)
    except UsageError as error:
        raise UsageError(f"in {path}, arm {name}: {error}") from None


def read_plan(path: str, out: str | None = None, model: str | None = None, data: str | None = None) -> Plan:
    """`model` replaces the file's start, its warm start included. `data` replaces the first data that it reads."""
    contents = read_yaml(path)
    for key in contents:
        require_choice(f"a key of {path}", key, _KEYS)
    seeds = contents.get("seeds", [0])
    folder = Path(required("out", out or str(contents.get("out") or ""))).expanduser()
    are_whole = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds)
    are_distinct = are_whole and 0 < len(set(seeds)) == len(seeds)
    require(are_distinct, "seeds", seeds, "be a list of different whole numbers")
    base = typed_settings(TrainConfig, _section(contents.get("base"), "base"), f"{path}, base,")
    warm_start = None
    if "warmstart" in contents:
        model = model or str(folder / "warmstart")
        settings = typed_settings(
            WarmStartConfig, _section(contents["warmstart"], "warmstart"), f"{path}, warmstart,"
        )
        settings.update(out=model, data=data or settings.get("data"))
        warm_start = WarmStartConfig(**settings)
        data = base.get("data") or str(Path(model) / "problems.jsonl")
    base["model"] = required("model", model or base.get("model"))
    base["data"] = required("data", data or base.get("data"))
    listed = _section(contents.get("arms"), "arms")
    arms = {name: _arm(name, changes, base, path) for name, changes in listed.items()}
    require(bool(arms), "arms", arms, "name at least one arm")
    quantize_after = str(contents.get("quantize_after", "nvfp4"))
    get_recipe(quantize_after)
    return Plan(folder, tuple(seeds), arms, warm_start, quantize_after)
