"""The SHA-256 of files, several at once."""

import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


@functools.cache
def _digest(path: Path, *_state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum(path: Path) -> str:
    state = path.stat()
    return _digest(path.resolve(), state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)


def checksums(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    """By each file's path within `folder`. One that has not changed is read once in a process."""
    files = [path for path in paths if path.is_file()]
    with ThreadPoolExecutor(8) as pool:
        return dict(
            zip((str(path.relative_to(folder)) for path in files), pool.map(_checksum, files), strict=True)
        )
