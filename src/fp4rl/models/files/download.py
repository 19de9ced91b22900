"""A hub model's files, from the hub or else from its client's cache."""

import contextlib
import glob
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.models.files.calibration import CALIBRATION_FILE
from fp4rl.models.files.drafter import DRAFTER_FILE
from fp4rl.models.files.tensors import shard_paths

_TOKENIZER_FILES = [
    "*token*.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "*template.json",
    "*.jinja",
]
_SMALL_FILES = ["*config.json", "*.index.json", "fp4rl_*.json", "README.md", *_TOKENIZER_FILES]
_WEIGHT_FILES = ["model*.safetensors", CALIBRATION_FILE, DRAFTER_FILE]
# How long the hub has to answer when the cache could stand in for it.
_PATIENCE_SECONDS = 10

_settled_for: set[Path] = set()
"""Cached folders that stood in for the hub. A command finds its model many times, and should wait only once."""


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub id may end in @ and a branch, a tag or a commit. A path has no revision."""
    if Path(name).is_absolute():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def _has_all_weights(folder: Path) -> bool:
    shards = shard_paths(folder)
    return bool(shards) and all(shard.exists() for shard in shards)


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            utils.enable_progress_bars()


def _reason(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, and log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private. Check the name, or log in with `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _fetch_listed(repository: str, revision: str | None, names: list[str], weights: bool) -> Path:
    """File by file, since some mirrors of the hub lack the listing by commit that `snapshot_download` asks for."""
    from huggingface_hub import hf_hub_download

    if "adapter_config.json" in names and "config.json" not in names:
        raise UsageError("it is an adapter. Fetch it with `hf download --local-dir`, and give that folder")
    folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent

    def fetch(patterns: list[str]) -> None:
        wanted = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
        with ThreadPoolExecutor(8) as pool:
            # The folder is named for its commit, which keeps all files to one version.
            list(pool.map(lambda name: hf_hub_download(repository, name, revision=folder.name), wanted))

    fetch(_SMALL_FILES)
    if weights:
        fetch([*_WEIGHT_FILES, *(glob.escape(shard.name) for shard in shard_paths(folder))])
    return folder


def _fetch(name: str, weights: bool) -> Path:
    from huggingface_hub import constants, model_info, try_to_load_from_cache

    repository, revision = split_revision(name)
    config = try_to_load_from_cache(repository, "config.json", revision=revision)
    cached = Path(config).parent if isinstance(config, str) else None
    usable = cached if cached and (not weights or _has_all_weights(cached)) else None
    if usable and usable in _settled_for:
        return usable
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if usable:
        timeout = min(timeout, _PATIENCE_SECONDS)
    try:
        listing = model_info(repository, revision=revision, timeout=timeout)
    except Exception as error:  # The hub's client raises many unrelated types.
        if cached is None:
            raise
        if usable is None:
            raise UsageError(
                f"{_reason(error)}. The copy in the cache lacks weights, so run this once where the hub answers"
            ) from None
        if not constants.HF_HUB_OFFLINE:
            warnings.warn(
                f"the cached copy of {name} is used, as the hub did not serve it: {_reason(error)}",
                stacklevel=1,
            )
        _settled_for.add(usable)
        return usable
    return _fetch_listed(repository, revision, [file.rfilename for file in listing.siblings or ()], weights)


def download(name: str, weights: bool) -> Path:
    """The model's folder in the cache. Without `weights`, only its config and tokenizer are fetched."""
    # A bar only for the weights, and only for a person.
    shows_bars = weights and sys.stderr.isatty()
    try:
        with contextlib.nullcontext() if shows_bars else _without_bars():
            return _fetch(name, weights)
    except Exception as error:
        raise UsageError(
            f"model is {name!r}, but that is no folder here and the hub did not serve it: {_reason(error)}."
        ) from None
