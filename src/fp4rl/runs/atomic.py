"""Files that are either whole or absent, whenever the process dies."""

import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock

from fp4rl.publishing import SCRATCH, flush

LOCK = ".lock"


def write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{uuid.uuid4().hex}{SCRATCH}")
    try:
        scratch.write_text(text, encoding="utf-8")
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def taking_turns(folder: Path) -> BaseFileLock:
    """As a context, waits until no other process is in such a block for this folder."""
    return FileLock(folder / LOCK)
