"""The settings that a command takes over from the run that made its model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fp4rl.runs import RunFolder
from fp4rl.train.record import stored_settings


def settings_of_run(model: str | None, names: Collection[str]) -> dict[str, Any]:
    """`model` may be a run, its result or one of its checkpoints. Any other gives none."""
    if not model:
        return {}
    path = Path(model).expanduser().resolve()
    folders = [path]
    if path.name in ("model", "adapter"):
        folders.append(path.parent)
    elif path.parent.name == "checkpoints":
        folders.append(path.parent.parent)
    for run in map(RunFolder, folders):
        if run.has_steps():
            return {name: value for name, value in stored_settings(run).items() if name in names}
    return {}
