"""A process together with all that it has started: ending them, and timing them.

Only Linux lists a process's children and its waits. On macOS, a tree is a process group, and all time counts.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

SECONDS_BETWEEN_READINGS = 0.5
"""A thread that has ended leaves no record of its waits, so a Stopwatch must be read this often."""


def _numbers_in(file: Path) -> list[int]:
    """None, if its thread has just ended."""
    try:
        return [int(word) for word in file.read_bytes().split()]
    except OSError:
        return []


def _threads(root: int) -> Iterator[Path]:
    """The folder in /proc of each thread of a process and of its descendants."""
    processes = [root]
    while processes:
        try:
            threads = list(Path(f"/proc/{processes.pop()}/task").iterdir())
        except OSError:
            continue
        for thread in threads:
            yield thread
            processes += _numbers_in(thread / "children")


def kill_tree(leader: int) -> None:
    """Its process group, and the groups that its descendants have made."""
    processes = {int(thread.parent.parent.name) for thread in _threads(leader)}
    # The leader's group comes last, since this process may be in it.
    for group in [*(processes - {leader}), leader]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


class Stopwatch:
    """Counts the time that a process has worked or slept, but not the time that it has waited for a core."""

    def __init__(self, pid: int | None) -> None:
        """Without a `pid`, all time counts."""
        self._pid = pid
        self._waits = self._waits_so_far()
        self._start = time.monotonic()
        self._waited = 0.0

    def _waits_so_far(self) -> dict[Path, float]:
        if self._pid is None:
            return {}
        records = {thread: _numbers_in(thread / "schedstat") for thread in _threads(self._pid)}
        return {thread: record[1] / 1e9 for thread, record in records.items() if record}

    def read(self) -> float:
        now = time.monotonic()
        waits = self._waits_so_far()
        # Threads wait side by side, so their waits do not add up.
        self._waited += max((wait - self._waits.get(thread, 0) for thread, wait in waits.items()), default=0)
        self._waits = waits
        return now - self._start - self._waited
