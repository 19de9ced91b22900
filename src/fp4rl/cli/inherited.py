"""The settings that a command takes over from the run that made its model."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4rl.cli.options import peek, typed_names
from fp4rl.errors import UsageError
from fp4rl.runs import RunFolder
from fp4rl.tasks.code_fingerprints import CODE_SETTINGS, named_code_in
from fp4rl.train.epochs import LENGTHS
from fp4rl.train.record import stored_settings


def settings_of_run(model: str | None, names: Collection[str]) -> dict[str, Any]:
    """`model` may be a run, its start, its result or one of its checkpoints. Any other gives none."""
    if not model:
        return {}
    path = Path(model).expanduser().resolve()
    folders = [path]
    if path.name in ("model", "adapter", "prepared", "best"):
        folders.append(path.parent)
    elif path.parent.name == "checkpoints":
        folders.append(path.parent.parent)
    for run in map(RunFolder, folders):
        if run.has_steps() and not run.holds_warm_start():
            return {name: value for name, value in stored_settings(run).items() if name in names}
    return {}


def resumed_folder(arguments: Sequence[str], stated: Mapping[str, Any]) -> str | None:
    """The --out of a command that is to resume. `stated` are the settings in its --config file."""
    flags = typed_names(arguments)
    if any(name in flags or stated.get(name) for name in ("resume", "resume_if_exists")):
        return peek(arguments, "--out")[0] or stated.get("out")
    return None


def with_one_length(stored: dict[str, Any], stated: dict[str, Any], flags: set[str]) -> dict[str, Any]:
    """The defaults for the flags. Steps and epochs are one setting, which a flag, the file or the run gives."""
    in_file = {name for name in LENGTHS if stated.get(name) is not None}
    given = (flags & LENGTHS) or in_file
    if given == LENGTHS:
        raise UsageError("both steps and epochs are given, but each says how long the run is. Remove one.")
    overridden = LENGTHS - given if given else set()
    return {name: value for name, value in (stored | stated).items() if name not in overridden}


def code_flags(settings: Mapping[str, Any]) -> str:
    """The flags that name the code among these settings, as one would type them. Empty if there is none."""
    words = []
    for field in CODE_SETTINGS:
        value = settings.get(field)
        if named_code_in(field, value):
            words += [f"--{field}", *([value] if isinstance(value, str) else value or ())]
    return shlex.join(words)


def require_no_code(inherited: Mapping[str, Any]) -> None:
    """For the settings that only a run's folder gives, which may have come from anyone."""
    if flags := code_flags(inherited):
        raise UsageError(
            "the model's run names Python code, which is run only if you ask. To run it, add --trust-run-code, "
            f"or name it yourself: {flags}"
        )


def without_shorter_limit(inherited: dict[str, Any], default: int) -> dict[str, Any]:
    """A run's length limit matters only if the command's own would cut its model's responses off."""
    is_longer = (inherited.get("max_new_tokens") or 0) > default
    return {name: value for name, value in inherited.items() if name != "max_new_tokens" or is_longer}
