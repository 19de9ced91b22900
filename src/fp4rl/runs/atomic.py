"""Files and folders that are either whole or absent, whenever the process dies."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock

from fp4rl.errors import UsageError

PARTIAL = ".partial"
LOCK = ".lock"


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + PARTIAL)
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


def taking_turns(folder: Path) -> BaseFileLock:
    """As a context, waits until no other process is in such a block for this folder."""
    return FileLock(folder / LOCK)


def remove_folder(folder: Path) -> None:
    """Renames first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


@contextlib.contextmanager
def building_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which replaces `folder` once all of it is on disk."""
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in partial.rglob("*"):
            _flush(path)
        remove_folder(folder)
        partial.rename(folder)
        _flush(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def require_unused(folder: Path, field: str = "out") -> None:
    """Refuse a place where writing could overwrite something, or cannot work."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(
            f"{field} is {str(folder)!r}, but that already holds something. Choose a new or empty folder."
        )
    parent = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(f"{field} is {str(folder)!r}, but {parent} is not a folder that can be written to.")
