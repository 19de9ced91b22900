"""Naming a model by what its files hold."""

import functools
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fp4rl.json_files import read_json
from fp4rl.models.files.drafter import DRAFTER_FILE
from fp4rl.models.files.tensors import shard_paths
from fp4rl.publishing import is_model_file

ORIGINAL_KEY = "fp4rl_original"
"""In the config of a base that a preparation stored in NVFP4: the name of the model that it was made from."""
TRAINING_STATE = ("adam_", "gate.", "progress.", DRAFTER_FILE)
"""How the files begin that a checkpoint has beside its model's."""
_DECIDING_FILES = ("model*.safetensors", "config.json", "hf_quant_config.json", "fp4rl_calibration.tensors")


class Base(NamedTuple):
    name: str
    """A hub id, or a path. A relative one starts at the adapter's folder."""
    folder: Path
    files: dict[str, str]
    """The SHA-256 of each file that decides its outputs."""
    original: str | None = None
    """The model that it was prepared from, which other programs can load, and its adapters suit too."""


def deciding_files(folder: Path) -> dict[str, str]:
    return checksums(folder, (path for pattern in _DECIDING_FILES for path in sorted(folder.glob(pattern))))


def identify(name: str, folder: Path) -> Base:
    original = read_json(folder / "config.json").get(ORIGINAL_KEY)
    return Base(name, folder, deciding_files(folder), original)


def digest_of(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def contents_of(folder: Path) -> dict[str, str]:
    """Checksums of all that a model or an adapter computes and tokenizes with, without the records of its making."""
    records = ("fp4rl_adapter.json", "fp4rl_export.json", "fp4rl_lineage.json", "fp4rl_preparation.json")
    left_out = (*TRAINING_STATE, *records, "fp4rl_best.json")
    shards = shard_paths(folder)
    paths = [path for path in folder.iterdir() if is_model_file(path.name) or path in shards]
    return checksums(folder, (path for path in paths if not path.name.startswith(left_out)))


def difference(now: dict[str, str], before: dict[str, str]) -> str | None:
    for name in sorted({*now, *before}):
        if name not in now:
            return f"{name} is missing"
        if name not in before:
            return f"{name} is new"
        if now[name] != before[name]:
            return f"{name} differs"
    return None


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
    with ThreadPoolExecutor(16) as pool:
        digests = list(pool.map(_checksum, files))
    return {str(path.relative_to(folder)): digest for path, digest in zip(files, digests, strict=True)}
