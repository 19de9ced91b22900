"""A run's folder: its settings, its logs and the places of its checkpoints."""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from fp4rl.errors import UsageError
from fp4rl.publishing import SCRATCH, discard, require_unused
from fp4rl.runs.atomic import LOCK, write_atomically

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
ROLLOUTS = "rollouts.jsonl"
LAYERS = "layers.jsonl"
SAMPLES = "samples.jsonl"
WARM_START = "warmstart"
"""The `command` in a warm start's config.json. An RL run's has none."""
LOGS = (METRICS, ROLLOUTS, LAYERS, SAMPLES)
# What a save that was killed leaves among the checkpoints. The second form is version 0.1's.
_HALF_SAVED = re.compile(r"\.step-\d+\.fp4rl\.\w+|step-\d+(\.old)?\.partial")
PHASES = ("rollout", "reward", "update", "sync")
"""The parts of a step, each with a `time_` field in its metrics."""


def require_known_version(path: Path, contents: Mapping[str, Any]) -> None:
    version = contents.get("format_version")
    if version != FORMAT_VERSION:
        newer = isinstance(version, int) and version > FORMAT_VERSION
        fix = "Upgrade fp4rl." if newer else "It was not written by fp4rl, or is damaged."
        raise UsageError(
            f"{path} has format_version {version!r}, but this version reads {FORMAT_VERSION}. {fix}"
        )


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_without_nan(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Mapping[str, Any]) -> str:
    """Strict JSON, in which a non-finite number is null."""
    try:
        return json.dumps(row, allow_nan=False, default=str) + "\n"
    except ValueError:
        return json.dumps(_without_nan(dict(row)), default=str) + "\n"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.prepared = self.path / "prepared"
        """The start of a run that prepares its own model."""
        self.best = self.path / "best"
        self._lock: BaseFileLock | None = None

    def result(self, has_adapters: bool) -> Path:
        return self.path / "adapter" if has_adapters else self.model

    def exists(self) -> bool:
        return (self.path / "config.json").exists()

    def has_steps(self) -> bool:
        """Tells a run from a model's folder, which has a config.json too."""
        return self.exists() and (self.path / METRICS).exists()

    def holds_warm_start(self) -> bool:
        return self.exists() and self.read_config().get("command") == WARM_START

    def is_unused(self) -> bool:
        """But for what a start that died at once left behind."""
        return all(path.name == LOCK or path.name.endswith(SCRATCH) for path in self.path.iterdir())

    def require_new(self) -> None:
        if self.exists():
            raise UsageError(
                f"out is {str(self.path)!r}, but that folder already holds a run or a model. "
                "Add --resume to continue a run, or choose another folder."
            )
        # A run may sit beside its own warm start, and beside what a start that died at once left behind.
        require_unused(self.path, beside=(LOCK, "warmstart"))

    def lock(self) -> None:
        """Become the only writer. The system releases the lock when the process ends."""
        try:
            self._lock = FileLock(self.path / LOCK, thread_local=False).acquire(blocking=False).lock
        except Timeout:
            raise UsageError(
                f"another process is writing to {self.path}. Stop it, or choose another folder."
            ) from None

    def lock_at(self, checkpoint: Path | None) -> None:
        """For a writer that has loaded this checkpoint, or found none."""
        self.lock()
        if self.latest_checkpoint() != checkpoint:
            raise UsageError(f"another process has advanced {self.path} meanwhile. Start this one again.")

    def begin(
        self, record: Mapping[str, Any], log_bytes: Mapping[str, int], notify: Callable[[str], None]
    ) -> None:
        """Stores the settings, and takes the logs back to where they were at the checkpoint."""
        self.write_config(record)
        for log in self.rewind_logs(log_bytes):
            notify(f"{log} is shorter than when the checkpoint was saved. Its missing rows stay missing.")

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def read_config(self) -> dict[str, Any]:
        path = self.path / "config.json"
        try:
            config = json.loads(path.read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise UsageError(f"{self.path} holds no run: it has no config.json.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"{path} cannot be read: {error}") from None
        require_known_version(path, config if isinstance(config, dict) else {})
        return dict(config)

    def write_config(self, config: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **config}, indent=2)
        write_atomically(self.path / "config.json", text + "\n")

    def append(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(map(json_line, rows))

    def rows(self, log: str) -> Iterator[dict[str, Any]]:
        """A log's rows, without a last line that is still being written."""
        path = self.path / log
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        yield dict(json.loads(line))
                except (ValueError, TypeError, RecursionError) as error:
                    raise UsageError(f"{path}, line {number}, is damaged: {error}") from None

    def flushed_log_sizes(self) -> dict[str, int]:
        """Put the logs on disk and return their lengths, for a checkpoint to remember."""
        sizes = {}
        for log in LOGS:
            if (self.path / log).exists():
                with (self.path / log).open("ab") as file:
                    os.fsync(file.fileno())
                    sizes[log] = file.tell()
        return sizes

    def rewind_logs(self, sizes: Mapping[str, int]) -> list[Path]:
        """Drop the rows of steps that will be run again, and any half line. Returns the logs that have lost rows."""
        short = []
        for log in LOGS:
            path = self.path / log
            size = sizes.get(log, 0)
            if size and (not path.exists() or path.stat().st_size < size):
                short.append(path)
                path.touch()
                with path.open("rb") as file:
                    size = sum(len(line) for line in file if line.endswith(b"\n"))
            if path.exists():
                os.truncate(path, size)
        return short

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        found = [
            path for path in self.path.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)
        ]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def latest_checkpoint(self) -> Path | None:
        checkpoints = self.checkpoints()
        return checkpoints[-1] if checkpoints else None

    def prune_checkpoints(self, keep: int) -> None:
        for path in self.path.glob("checkpoints/*"):
            if _HALF_SAVED.fullmatch(path.name) and path.is_dir():
                shutil.rmtree(path)
            elif _HALF_SAVED.fullmatch(path.name):
                path.unlink()
        for path in self.checkpoints()[::-1][keep:]:
            discard(path)

    def discard_prepared(self) -> None:
        discard(self.prepared / "base")
        discard(self.prepared)

    def discard_checkpoints(self) -> None:
        self.prune_checkpoints(keep=0)
        with contextlib.suppress(OSError):
            (self.path / "checkpoints").rmdir()
