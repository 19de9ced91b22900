"""Finding a run's inputs again after they were moved together with it."""

import glob
import os
from pathlib import Path
from typing import Any

_PATHS = ("data", "eval_data", "model", "adapter", "teacher")
_CODE = ("reward", "tools", "environment", "loss")


def _exists(place: Path) -> bool:
    """Data may be a pattern."""
    return place.exists() or any(glob.iglob(str(place), recursive=True))  # noqa: PTH207


def _followed(place: Any, before: Path | None, now: Path, is_data: bool) -> Any:
    if isinstance(place, list):
        return [_followed(entry, before, now, is_data) for entry in place]
    if not isinstance(place, str) or not Path(place).is_absolute() or _exists(Path(place)):
        return place
    candidates = [now / os.path.relpath(place, before)] if before else []
    # Older records do not say where the run lay. Data is compared by its contents, so a guess does no harm.
    parts = Path(place).parts[1:] if is_data and not before else ()
    candidates += [
        folder.joinpath(*parts[at:]) for folder in (now, *now.parents[:2]) for at in range(len(parts))
    ]
    return next((os.path.normpath(path) for path in candidates if _exists(path)), place)


def with_moved_paths(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A path that is gone is replaced by the one that lies to the run as it once did, if that exists."""
    stated = Path(str(record.get("folder") or record.get("out")))
    before = stated if stated.is_absolute() else None
    now = folder.resolve()

    def code(name: Any) -> Any:
        if not isinstance(name, str):
            return list(map(code, name)) if isinstance(name, list) else name
        file, colon, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
        return f"{_followed(file, before, now, False)}{colon}{function}"

    moved = {key: _followed(record[key], before, now, key == "data") for key in _PATHS if key in record}
    return record | moved | {key: code(record[key]) for key in _CODE if key in record}
