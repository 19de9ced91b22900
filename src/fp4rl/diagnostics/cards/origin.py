"""What a new card takes over from the model that the work began with."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fp4rl.diagnostics.cards.names import hub_id, model_name
from fp4rl.models import Source
from fp4rl.publishing import CARD, own_card

HISTORY_HEADING = "## How it was made\n\n"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_MOST_CHARACTERS = 1 << 20
_LICENCE_FORMS = {
    "license": r"[\w.+-]{1,100}",
    "license_name": r"[\w.+-]{1,100}",
    # Without a login or a query. A relative link would lead nowhere from the new model.
    "license_link": r"https://[\w./%+~-]{1,300}",
}


def _front_matter(folder: Path) -> dict[str, Any]:
    """A card that cannot be read states nothing."""
    with contextlib.suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        with (folder / CARD).open(encoding="utf-8-sig") as file:
            found = _FRONT_MATTER.match(file.read(_MOST_CHARACTERS))
        if found and isinstance(stated := yaml.safe_load(found[1]), dict):
            return stated
    return {}


def _licence(folder: Path) -> dict[str, str]:
    stated = _front_matter(folder)
    licence = {
        key: value
        for key, form in _LICENCE_FORMS.items()
        if isinstance(value := stated.get(key), str) and re.fullmatch(form, value, re.ASCII)
    }
    return licence if "license" in licence else {}


@dataclass(frozen=True)
class Origin:
    """By default, that of a model which starts from random weights."""

    name: str = "random weights"
    """In Markdown."""
    hub_id: str | None = None
    """The base, or else the published model that it was made from."""
    is_on_hub: bool = False
    """Whether `hub_id` is the very model."""
    licence: dict[str, str] = field(default_factory=dict)
    history: str = ""
    """The stages in its own card, if that is one of ours."""

    @classmethod
    def of(cls, source: Source) -> "Origin":
        published = hub_id(source.name)
        is_on_hub = published is not None
        if not is_on_hub and own_card(source.base):
            published = hub_id(str(_front_matter(source.base).get("base_model") or ""))
        licence = _licence(source.base)
        if source.adapter and _licence(source.adapter) not in ({}, licence):
            licence = {}
        is_local = source.adapter or not is_on_hub
        card = own_card(source.adapter or source.base) if is_local else None
        history = (card or "").partition(HISTORY_HEADING)[2].strip()
        return cls(model_name(source.name), published, is_on_hub, licence, history)
