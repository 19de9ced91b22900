"""A checkpoint: a Hugging Face model folder or an adapter's, plus Adam's moments and the run's position."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.json_files import read_json, write_json
from fp4rl.models import save_model
from fp4rl.models.adapters.files import read_like
from fp4rl.models.files.identity import checksums
from fp4rl.models.files.parameters import read_parameters, split_parameters
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.objectives.triage import GateCalibration
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import Optimizer
from fp4rl.runs import FORMAT_VERSION, RunFolder
from fp4rl.runs.atomic import building_folder
from fp4rl.runs.folder import require_known_version
from fp4rl.train.config import TrainConfig


class State(Protocol):
    config: TrainConfig
    masters: MasterWeights
    optimizer: Optimizer
    calibration: GateCalibration


@dataclass
class Progress:
    """Every random stream is a function of the seed and these counters."""

    step: int = 0
    data_position: int = 0
    optimizer_updates: int = 0
    skipped_steps: int = 0
    log_bytes: dict[str, int] = field(default_factory=dict)


def _write_model(engine: State, tokenizer: Tokenizer, folder: Path, compact: bool = False) -> None:
    masters = engine.masters
    whole = masters.whole(masters.parameters.items())
    save_model(masters.model, tokenizer, folder, whole, masters.sampler_model.recipe, compact=compact)


def _send_to_writer(engine: State, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for _ in engine.masters.whole(tensors):
        pass


def save_final_model(run: RunFolder, engine: State, tokenizer: Tokenizer) -> None:
    if not engine.masters.is_writer:
        return _send_to_writer(engine, engine.masters.parameters.items())
    with building_folder(run.result(engine.masters.model.lora is not None)) as folder:
        return _write_model(engine, tokenizer, folder)


def save_checkpoint(run: RunFolder, progress: Progress, engine: State, tokenizer: Tokenizer) -> None:
    if engine.masters.is_writer:
        progress = dataclasses.replace(progress, log_bytes=run.flushed_log_sizes())
    write_checkpoint(run.checkpoint(progress.step), progress, engine, tokenizer)
    if engine.masters.is_writer:
        run.prune_checkpoints(engine.config.keep_checkpoints)


def write_checkpoint(place: Path, progress: Progress, engine: State, tokenizer: Tokenizer) -> None:
    """Every rank calls this. The files hold whole tensors, so any number of ranks can resume from them."""
    optimizer, model = engine.optimizer, engine.masters.model
    if not engine.masters.is_writer:
        for tensors in (engine.masters.parameters.items(), *map(optimizer.moments, optimizer.kinds)):
            _send_to_writer(engine, tensors)
        return
    progress = dataclasses.replace(progress, optimizer_updates=optimizer.updates)
    with building_folder(place) as folder:
        _write_model(engine, tokenizer, folder, compact=True)
        for kind in optimizer.kinds:
            moments = engine.masters.whole(optimizer.moments(kind))
            write_tensors(
                folder,
                moments if model.lora else split_parameters(model.config, moments),
                stem=f"adam_{kind}",
            )
        if engine.calibration.updates:
            state = {"depths": engine.calibration.depths, "updates": torch.tensor(engine.calibration.updates)}
            write_tensors(folder, state.items(), stem="gate")
        record = dataclasses.asdict(progress) | {"sha256": checksums(folder, sorted(folder.rglob("*")))}
        write_json(
            folder / "progress.json",
            {"format_version": FORMAT_VERSION, **record, "own_sha256": _own_sum(record)},
        )


def _own_sum(record: dict[str, Any]) -> str:
    names = [*(entry.name for entry in dataclasses.fields(Progress)), "sha256"]
    return hashlib.sha256(
        json.dumps([record.get(name) for name in names], sort_keys=True).encode()
    ).hexdigest()


def damaged_file(checkpoint: Path) -> Path | None:
    """An older checkpoint has no checksums, and passes."""
    path = checkpoint / "progress.json"
    try:
        stored = read_json(path)
    except UsageError:
        return path
    require_known_version(path, stored)
    if not {"sha256", "own_sha256"} & stored.keys():
        return None
    if stored.get("own_sha256") != _own_sum(stored):
        return path
    found = checksums(checkpoint, checkpoint.rglob("*"))
    return next(
        (checkpoint / name for name, digest in stored["sha256"].items() if found.get(name) != digest), None
    )


def last_checkpoint(run: RunFolder) -> Path | None:
    """Refuses one that is damaged, and names the last that is whole."""
    checkpoints = run.checkpoints()
    if not checkpoints or not (damaged := damaged_file(checkpoints[-1])):
        return checkpoints[-1] if checkpoints else None
    whole = next((path for path in checkpoints[-2::-1] if not damaged_file(path)), None)
    later = " and ".join(map(str, checkpoints[checkpoints.index(whole) + 1 if whole else 0 :]))
    then = f"resume from {whole}, which is whole" if whole else "start again: no earlier checkpoint is whole"
    raise UsageError(f"{damaged} is missing or damaged. Restore it, or delete {later} to {then}.")


def read_progress(checkpoint: Path) -> Progress:
    path = checkpoint / "progress.json"
    stored = read_json(path)
    require_known_version(path, stored)
    values = {entry.name: stored.get(entry.name) for entry in dataclasses.fields(Progress)}
    sizes = values.pop("log_bytes")
    counts = [*values.values(), *sizes.values()] if isinstance(sizes, dict) else [None]
    if not all(type(count) is int and 0 <= count < 2**62 for count in counts):
        raise UsageError(f"{path} is damaged. Delete {checkpoint} to resume from the checkpoint before it.")
    return Progress(**{entry.name: stored[entry.name] for entry in dataclasses.fields(Progress)})


def restore_engine(checkpoint: Path, progress: Progress, engine: State) -> None:
    """Everything but the weights, which the engine was built from."""
    model = engine.masters.model
    for kind in engine.optimizer.kinds:
        moments, reader = dict(engine.optimizer.moments(kind)), TensorReader(checkpoint, f"adam_{kind}")
        for name, stored in read_like(reader, moments) if model.lora else read_parameters(reader, model):
            moments[name].copy_(engine.masters.part(name, stored))
    engine.optimizer.set_updates(progress.optimizer_updates)
    if (checkpoint / "gate.safetensors").exists():
        reader = TensorReader(checkpoint, "gate")
        engine.calibration = GateCalibration(reader.read("depths"), int(reader.read("updates", ())))
