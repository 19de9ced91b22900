"""What a card may call a model or a data set. It is published, so it names no local folder and no user."""

import contextlib
import getpass
import re
from pathlib import Path

from fp4rl.arguments import ROWS
from fp4rl.models.files.download import split_revision
from fp4rl.plain_text import plain
from fp4rl.tasks.data.files import hub_repository
from fp4rl.tasks.data.gym import is_gym
from fp4rl.tasks.data.sources import DataSources, is_local, source_list

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# These say nothing without the folder that they lie in.
_PART_OF_A_RUN = re.compile(r"model|adapter|prepared|base|best|step-\d+|[0-9a-f]{16,}")


def code(text: object) -> str:
    """A code span on one line, within which Markdown and HTML stay text."""
    line = " ".join(plain(str(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line or ' '}`"


def _names_the_user(name: str) -> bool:
    users = {Path("~").expanduser().name}
    with contextlib.suppress(KeyError, OSError):
        users.add(getpass.getuser())
    return any(re.search(rf"(?i)(?<![a-z]){re.escape(user)}(?![a-z])", name) for user in users if user)


def _last_part(path: str, otherwise: str) -> str:
    # A pattern such as *.jsonl says less than its folder.
    name = next((part for part in reversed(Path(path).parts) if not part.startswith("*")), "")
    is_telling = name.strip(".~/") and not _PART_OF_A_RUN.fullmatch(name)
    return code(name) if is_telling and not _names_the_user(name) else otherwise


def hub_id(model: str) -> str | None:
    """Without its revision. A local model's name must be absolute."""
    repository, _ = split_revision(model)
    return repository if _HUB_ID.fullmatch(repository) else None


def model_name(model: str) -> str:
    return code(model) if hub_id(model) else _last_part(model, "a local model")


def data_name(source: str) -> str:
    if source.startswith(ROWS):
        return "rows from a Python program"
    if is_gym(source):
        # Its settings are free text.
        return code(":".join(source.split(":")[:2]))
    return _last_part(source, "local files") if is_local(source) else code(source)


def data_names(data: DataSources | None) -> str:
    return ", ".join(map(data_name, source_list(data)))


def hub_data_sets(data: DataSources | None) -> list[str]:
    return [name for name in map(hub_repository, source_list(data)) if name]
