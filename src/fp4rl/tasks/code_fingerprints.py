"""What identifies a user's rewards, tools, environment and loss in stored results: digests of their source."""

import ast
import contextlib
import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fp4rl.arguments import PYTHON, Given
from fp4rl.tasks.rewards.settings import RewardSettings

CODE_SETTINGS = ("reward", "tools", "environment", "loss")


def named_code_in(field: str, value: Any) -> list[str]:
    """The entries of one of CODE_SETTINGS that are a user's code, and no built-in reward or loss."""
    names = [value] if isinstance(value, str) else list(value or ())
    return [name for name in names if field not in ("reward", "loss") or ":" in name]


def _module_file(module: str, roots: Sequence[Path]) -> Path | None:
    """Found without importing anything."""
    relative = module.replace(".", "/")
    places = (root / name for root in roots for name in (f"{relative}.py", f"{relative}/__init__.py"))
    return next((place.resolve() for place in places if place.is_file()), None)


def _imported_files(file: Path, roots: Sequence[Path]) -> Iterator[Path | None]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        # Importing it will say what is wrong.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_module_file(alias.name, roots) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            near = list(file.parents)[node.level - 1 : node.level] if node.level else roots
            for name in ("__init__", *(alias.name for alias in node.names)):
                yield _module_file(f"{node.module}.{name}" if node.module else name, near)
            if node.module:
                yield _module_file(node.module, near)


def _source_files(location: str) -> set[Path]:
    """A file or module, and what it imports from beside it or from the working directory."""
    first: Path | None
    if location.endswith(".py"):
        first = Path(location).resolve()
        home = first.parent
    else:
        search = [*map(Path, sys.path), Path.cwd()]
        home = next((root for root in search if _module_file(location, [root])), Path.cwd())
        first = _module_file(location, [home])
    # Installed libraries are not the user's code, and neither are we.
    roots = [root for root in (home, Path.cwd()) if root.name not in ("site-packages", "dist-packages")]
    ours = Path(__file__).resolve().parents[1]
    found: set[Path] = set()
    pending = [first]
    while pending:
        file = pending.pop()
        if file and file.is_file() and file not in found and not file.is_relative_to(ours):
            found.add(file)
            pending.extend(_imported_files(file, roots))
    return found


def _sources(name: str) -> list[str]:
    """With what is taken from them, but without their places, so that the files may move."""
    location, _, attribute = name.rpartition(":")
    if name.endswith(".py") or not location:
        location, attribute = name, ""
    if isinstance(name, Given) and name.startswith(PYTHON):
        code = getattr(name.value, "func", name.value)
        # A prompt keeps no source of what was typed at it.
        with contextlib.suppress(OSError, TypeError):
            return [attribute, inspect.getsource(code if hasattr(code, "__name__") else type(code))]
        return [attribute]
    texts = sorted(file.read_text("utf-8", "replace") for file in _source_files(location))
    return [attribute, *texts] if texts else [name]


def code_fingerprints(settings: RewardSettings) -> dict[str, str]:
    """For each of CODE_SETTINGS that names code."""
    found = {}
    for field in CODE_SETTINGS:
        # Only the settings of training have a loss.
        value = getattr(settings, field, None)
        if code := named_code_in(field, value):
            names = settings.rewards if field == "reward" else code
            sources = [_sources(name) if name in code else name for name in names]
            found[field] = hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
    return found
