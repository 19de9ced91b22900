"""A checkpoint's progress.json: where the run stands, and the checksums of the files beside it."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json, write_json
from fp4rl.models.files.drafter import DRAFTER_FILE
from fp4rl.models.files.identity import checksums
from fp4rl.runs.folder import FORMAT_VERSION, RunFolder, require_known_version

PROGRESS_FILE = "progress.json"


@dataclass
class Progress:
    """Every random stream is a function of the seed and these counters."""

    step: int = 0
    data_position: int = 0
    optimizer_updates: int = 0
    skipped_steps: int = 0
    log_bytes: dict[str, int] = field(default_factory=dict)
    data_mix: dict[str, Any] = field(default_factory=dict)
    """Where the position alone does not decide the next prompts, all that does. Otherwise it is not stored."""


_FIELDS = [entry.name for entry in dataclasses.fields(Progress) if entry.name != "data_mix"]


def _own_sum(record: dict[str, Any]) -> str:
    names = [*_FIELDS, "sha256", "data_mix"] if "data_mix" in record else [*_FIELDS, "sha256"]
    text = json.dumps([record.get(name) for name in names], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def write_progress(checkpoint: Path, progress: Progress) -> None:
    """Call it last, since it records the checksums of the other files."""
    record = dataclasses.asdict(progress)
    if not progress.data_mix:
        del record["data_mix"]
    # A drafter changes no result, so a checkpoint is whole without it.
    files = sorted(path for path in checkpoint.rglob("*") if path.name != DRAFTER_FILE)
    record["sha256"] = checksums(checkpoint, files)
    record["own_sha256"] = _own_sum(record)
    write_json(checkpoint / PROGRESS_FILE, {"format_version": FORMAT_VERSION, **record})


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / PROGRESS_FILE
    stored = read_json(path)
    require_known_version(path, stored)
    counts = [stored.get(name) for name in _FIELDS if name != "log_bytes"]
    sizes = stored.get("log_bytes")
    if not isinstance(sizes, dict) or not all(map(_is_count, [*counts, *sizes.values()])):
        raise UsageError(f"{path} is damaged. Delete {checkpoint} to resume from the checkpoint before it.")
    return Progress(**{name: stored[name] for name in _FIELDS}, data_mix=stored.get("data_mix", {}))


def progress_towards(steps: int, checkpoint: Path | None) -> Progress:
    """Of a run that is to end after `steps`."""
    progress = read_progress(checkpoint) if checkpoint else Progress()
    rule = f"be at least {progress.step}, the step of the run's last checkpoint"
    require(steps >= progress.step, "steps", steps, rule)
    return progress


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def damaged_file(checkpoint: Path) -> Path | None:
    """An older checkpoint has no checksums, and passes."""
    path = checkpoint / PROGRESS_FILE
    try:
        stored = read_json(path)
    except UsageError:
        return path
    require_known_version(path, stored)
    if "sha256" not in stored and "own_sha256" not in stored:
        return None
    if stored.get("own_sha256") != _own_sum(stored):
        return path
    found = checksums(checkpoint, checkpoint.rglob("*"))
    for name, digest in stored["sha256"].items():
        if found.get(name) != digest:
            return checkpoint / name
    return None


def last_checkpoint(run: RunFolder) -> Path | None:
    """Refuses one that is damaged, and names the last that is whole."""
    checkpoints = run.checkpoints()
    if not checkpoints:
        return None
    damaged = damaged_file(checkpoints[-1])
    if damaged is None:
        return checkpoints[-1]
    broken = [checkpoints.pop()]
    while checkpoints and damaged_file(checkpoints[-1]):
        broken.insert(0, checkpoints.pop())
    if checkpoints:
        then = f"resume from {checkpoints[-1]}, which is whole"
    else:
        then = "start again: no earlier checkpoint is whole"
    listed = " and ".join(map(str, broken))
    raise UsageError(f"{damaged} is missing or damaged. Restore it, or delete {listed} to {then}.")
