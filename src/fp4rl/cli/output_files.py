"""The files that flags such as --json write, which must never cost an input or a part of a run or a model."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.json_files import read_json
from fp4rl.publishing import is_model_file
from fp4rl.runs.atomic import LOCK
from fp4rl.runs.folder import LOGS, METRICS
from fp4rl.tasks.data.sources import files_of

_DATA_FIELDS = ("data", "eval_data", "files", "against")
_SIGNS_OF_OUR_FOLDERS = (METRICS, "*.safetensors", "*.gguf", "fp4rl_*.json")


def _named_paths(settings: Any, but: str | None = None) -> Iterator[Path]:
    """Every setting's text as a path, with the file of a file.py:function and the shards of data."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        for text in value if isinstance(value, tuple) else [value]:
            if isinstance(text, str) and field.name != but and "\0" not in text:
                for name in filter(None, (text, text.rpartition(":")[0])):
                    # Unlike Path's, these take any text.
                    yield Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
                if field.name in _DATA_FIELDS:
                    yield from (path.resolve() for path in files_of(text))


def _is_ours(folder: Path) -> bool:
    """Whether it holds a run or a model."""
    has_begun = (folder / "config.json").exists() and (folder / LOCK).exists()
    return has_begun or any(any(folder.glob(sign)) for sign in _SIGNS_OF_OUR_FOLDERS)


def _is_part_of_study(path: Path) -> bool:
    if path.name in ("summary.md", "summary.json", "summary.png", "accuracy.png"):
        return any(map(_is_part_of_study, path.parent.glob("results/*.json")))
    with contextlib.suppress(UsageError):
        return path.match("results/*-seed*.json") and {"arm", "curves"} <= read_json(path).keys()
    return False


def _is_part_of_run_or_model(path: Path, out: str | None) -> bool:
    """Reports of one's own may lie beside those files, and be written again."""
    will_be_ours = out is not None and Path(out).expanduser().resolve() == path.parent
    if not (will_be_ours or _is_ours(path.parent)):
        return False
    if is_model_file(path.name) or path.name in LOGS:
        return True
    return path.exists() and path.suffix not in (".json", ".html", ".htm")


def _fault(path: Path, inputs: Sequence[Path], out: str | None) -> str | None:
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        return "must be a file in a folder that exists"
    if not os.access(path.parent, os.W_OK):
        return "its folder cannot be written to"
    is_code = path.suffix == ".py" and path.exists()
    if is_code or path.resolve() in inputs:
        return "that is an input or another output, and would be lost. Choose another file"
    # The files of a hub model are links to others.
    if any(
        _is_part_of_run_or_model(form, out) for form in (path.parent.resolve() / path.name, path.resolve())
    ):
        return "that file belongs to a run or a model. Choose another"
    if _is_part_of_study(path.resolve()):
        return "that file belongs to a study. Choose another"
    return None


def check_writable(options: Any, *fields: str, inputs: Sequence[Any] = ()) -> None:
    """For the options that name files to write. `inputs` are further settings, whose files the command reads too."""
    for field in fields:
        if (name := getattr(options, field)) is None:
            continue
        named = [*_named_paths(options, but=field), *(path for more in inputs for path in _named_paths(more))]
        if fault := _fault(Path(name), named, getattr(options, "out", None)):
            raise UsageError(f"{field} is {name!r}, but {fault}.")
