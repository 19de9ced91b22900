"""Small JSON files that hold one object."""

import json
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(contents, dict):
        raise UsageError(f"{path} holds a {type(contents).__name__}, but must hold a JSON object.")
    return contents


def write_json(path: Path, contents: object) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
