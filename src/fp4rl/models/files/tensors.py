"""Sharded safetensors, read and written a tensor at a time."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json, write_json
from fp4rl.publishing import flush

_SHARDS_HELD = 3


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def shard_paths(folder: Path, stem: str = "model") -> list[Path]:
    """Those that the index lists. A single file wins over an index that does not list it, which is left over."""
    single = folder / f"{stem}.safetensors"
    index = folder / f"{stem}.safetensors.index.json"
    listed = []
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(map(_is_file_name, names.values())):
            raise UsageError(f"{index} must have a weight_map from tensors to files in the same folder.")
        listed = [folder / name for name in sorted(set(names.values()))]
    return [single] if single.exists() and single not in listed else listed


class TensorReader:
    """The tensors of `stem`.safetensors, or of the shards that its index lists."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        # A shard of experts lists thousands of tensors, which each opening would parse again.
        self._last_opened = functools.lru_cache(1)(self._open)
        if not (shards := shard_paths(folder, stem)):
            raise UsageError(
                f"{folder} holds no {stem}.safetensors. Pickled weights (.bin, .pt) are never loaded: "
                "save the model with safetensors."
            )
        for path in shards:
            with self._open(path) as shard:
                self.files.update(dict.fromkeys(shard.keys(), path))

    @staticmethod
    def _open(path: Path) -> Any:
        try:
            return safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise UsageError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self.files:
            raise UsageError(f"{self.folder} lacks the tensor {name}, which its config.json calls for.")
        shard = self._last_opened(self.files[name])
        try:
            tensor: Tensor = shard.get_tensor(name)
        except (SafetensorError, RuntimeError, ValueError) as error:
            raise UsageError(f"{name} in {self.files[name]} is damaged ({error}).") from None
        if shape is not None and tensor.shape != shape:
            raise UsageError(
                f"{name} in {self.folder} has shape {tuple(tensor.shape)}, but config.json calls for {tuple(shape)}."
            )
        return tensor

    def read_decoded(self, name: str) -> Tensor:
        """For a tensor whose shape no config states."""
        return self.read(name)


def read_versioned(path: Path, what: str, version: str, fix: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """All tensors and the metadata of a small file of ours, such as a calibration."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"the {what} in {path} is damaged ({error}). {fix}") from None
    found = metadata.get("format_version")
    require(found == version, f"the format_version of {path}", found, f"be {version}. Upgrade fp4rl")
    return tensors, metadata


def _shards_on_host(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard = {}
            size = 0
        # Zeroing maps the new pages on all cores. A copy from a GPU would map them on one.
        shard[name] = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        size += tensor.nbytes
    yield shard


def _write_shard(path: Path, shard: dict[str, Tensor]) -> Path:
    # safetensors ignores the umask, so an empty file shows which mode it would give.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(shard, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write to {path.parent}: {error}") from error
    path.chmod(mode)
    return path


def _flush_once_written(write: Future[Path]) -> None:
    flush(write.result())


def write_tensors(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    stem: str = "model",
    shard_bytes: int = 2 << 30,
    *,
    durable: bool = True,
) -> None:
    """Shards are written, and if `durable` flushed to disk, while later ones are copied. Up to three are in memory."""
    shards: list[list[str]] = []
    writes: list[Future[Path]] = []
    flushes: list[Future[None]] = []
    total = 0
    with ThreadPoolExecutor(_SHARDS_HELD) as writers, ThreadPoolExecutor(_SHARDS_HELD) as flushers:
        for shard in _shards_on_host(tensors, shard_bytes):
            writes.append(writers.submit(_write_shard, folder / f"{stem}-{len(shards)}.partial", shard))
            if durable:
                flushes.append(flushers.submit(_flush_once_written, writes[-1]))
            shards.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
            if len(writes) >= _SHARDS_HELD:
                writes[-_SHARDS_HELD].result()
    # The system may report a failed write to the first flush alone, so no error can be left for a later one.
    for job in writes + flushes:
        job.result()
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        numbering = f"-{index + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = (folder / f"{stem}-{index}.partial").rename(folder / f"{stem}{numbering}.safetensors")
        weight_map.update(dict.fromkeys(names, path.name))
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", listing)
