"""The settings that a command takes over from the run that made its model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from fp4rl.runs import RunFolder
from fp4rl.train.record import stored_settings


def settings_of_run(model: str | None, names: Collection[str]) -> dict[str, Any]:
    """`model` may be a run, its result or one of its checkpoints. Any other gives none."""
    path = Path(model or "").expanduser().resolve()
    within = {"model": 1, "adapter": 1}.get(path.name, 2 * (path.parent.name == "checkpoints"))
    runs = (RunFolder(folder) for folder in ([path, *path.parents][: within + 1] if model else ()))
    run = next((run for run in runs if run.has_steps()), None)
    return (
        {} if run is None else {name: value for name, value in stored_settings(run).items() if name in names}
    )
