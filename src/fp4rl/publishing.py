"""Writing and deleting output folders. Only files that we write are ever replaced or deleted."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from fp4rl.errors import UsageError

SCRATCH = ".fp4rl.partial"
_LOCK = ".fp4rl.lock"
CARD = "README.md"
_SEAL = "\n<!-- fp4rl card, version 1. Once edited, it is never replaced. "
# Readers know a folder by these, so they are the last to appear and the first to go.
_MARKS = (
    *("adapter_config.json", "fp4rl_adapter.json", "config.json"),
    *("progress.json", "fp4rl_export.json", "fp4rl_preparation.json", "fp4rl_best.json"),
)
_TENSOR_STEMS = ("model", "adapter_model", "lora", "gate", "adam_exp_avg", "adam_exp_avg_sq")
_TENSOR_ENDINGS = (".safetensors", "-?????-of-?????.safetensors", ".safetensors.index.json")
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
"""An engine does not load a model with a vision tower without them."""
MODEL_FILES = (
    *_MARKS,
    *PROCESSOR_FILES,
    *(stem + ending for stem in _TENSOR_STEMS for ending in _TENSOR_ENDINGS),
    *("fp4rl_recipe.json", "fp4rl_static_scales.json", "fp4rl_calibration.tensors", "fp4rl_lineage.json"),
    *("fp4rl_drafter.tensors", "hf_quant_config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
"""Patterns for what we write into the folder of a model, an adapter or a checkpoint."""


def is_model_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def write_own_card(folder: Path, text: str) -> None:
    """Its last line has a checksum, which tells it from a card that a user wrote or edited."""
    (folder / CARD).write_text(_sealed(text), encoding="utf-8")


def own_card(folder: Path) -> str | None:
    """The text of the folder's card, if it is as we wrote it."""
    try:
        stored = (folder / CARD).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return None
    text = stored.rpartition(_SEAL)[0]
    return text if _sealed(text) == stored else None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # Buckets and some network file systems have no hard links.
        shutil.copyfile(source, target)


def require_writable(folder: Path, field: str = "out") -> None:
    nearest = next(path for path in [folder, *folder.absolute().parents] if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{field} is {str(folder)!r}, but {nearest} is not a folder that can be written to.")


def _counts_as_content(name: str) -> bool:
    """A new volume may hold lost+found, and our own hidden work is no result."""
    return name != "lost+found" and not fnmatchcase(name, ".*fp4rl.*")


def require_unused(folder: Path, field: str = "out", beside: Collection[str] = ()) -> None:
    """Refuse a place where writing could overwrite something, or cannot work. It may hold the names in `beside`."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    if folder.is_file() or any(map(_counts_as_content, names.difference(beside))):
        raise UsageError(
            f"{field} is {str(folder)!r}, but that already holds something. Choose a new or empty folder."
        )
    require_writable(folder, field)


def _marks_last(folder: Path) -> list[Path]:
    def place(path: Path) -> int:
        return _MARKS.index(path.name) if path.name in _MARKS else -1

    return sorted(folder.iterdir(), key=place)


def discard(folder: Path) -> None:
    """Deletes a model's files, and then its folder, unless that holds others or is a mount point."""
    if not folder.is_dir():
        return
    for path in reversed(_marks_last(folder)):
        if is_model_file(path.name):
            path.unlink()
    if own_card(folder):
        (folder / CARD).unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def published_place(path: Path) -> Path:
    """Where something that is being written under `publishing` will lie."""
    parts = []
    for part in path.resolve().parts:
        if part.startswith(".") and part.endswith(SCRATCH):
            part = part.removesuffix(SCRATCH).removeprefix(".")
        parts.append(part)
    return Path(*parts)


@contextlib.contextmanager
def _locked(path: Path, folder: Path, waits: bool) -> Iterator[None]:
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=waits)
    except Timeout:
        raise UsageError(
            f"another process is writing to {folder}. Stop it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        # While it is held, so that no one else has locked this file.
        path.unlink(missing_ok=True)
        lock.release()


def _move_in(scratch: Path, folder: Path, replace: bool) -> None:
    if replace:
        discard(folder)
    else:
        require_unused(folder)
    if not folder.exists():
        scratch.rename(folder)
        flush(folder.parent)
        return
    for path in _marks_last(scratch):
        if path.is_dir() and (folder / path.name).is_dir():
            _move_in(path, folder / path.name, replace)
        elif path.name != CARD or not os.path.lexists(folder / CARD):
            path.replace(folder / path.name)
    flush(folder)


@contextlib.contextmanager
def publishing(folder: Path, replace: bool = False, waits: bool = False) -> Iterator[Path]:
    """Locks `folder`, and yields a scratch folder. What the block writes there moves in once all of it is on disk.

    The folder must be new or empty, unless the result is to `replace` a model in it. A second writer is refused,
    unless it `waits`.
    """
    folder = folder.resolve()
    require_writable(folder)
    # A folder that exists stays: it may be a mount point or the working directory, or lie in a read-only parent.
    home, prefix = (folder, "") if folder.exists() else (folder.parent, f".{folder.name}")
    home.mkdir(parents=True, exist_ok=True)
    scratch = home / (prefix + SCRATCH)
    with _locked(home / (prefix + _LOCK), folder, waits):
        if not replace:
            require_unused(folder)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
            written = list(scratch.rglob("*"))
            for path in written:
                flush(path)
            if written:
                _publish_or_keep(scratch, folder, replace)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _publish_or_keep(scratch: Path, folder: Path, replace: bool) -> None:
    try:
        _move_in(scratch, folder, replace)
    except UsageError:
        kept = scratch.replace(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=scratch.parent))
        raise UsageError(
            f"something else was written to {folder} meanwhile. The result is in {kept}."
        ) from None
