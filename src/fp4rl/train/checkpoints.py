"""A checkpoint: a Hugging Face model folder, plus Adam's moments and the run's position."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.models import Tokenizer, save_model
from fp4rl.models.checkpoint import read_parameters, split_parameters
from fp4rl.models.tensor_files import TensorReader, read_json, write_json, write_tensors
from fp4rl.runs import FORMAT_VERSION, RunFolder
from fp4rl.runs.atomic import building_folder
from fp4rl.runs.folder import require_known_version
from fp4rl.train.optimizer import MOMENTS, Optimizer


@dataclass
class Progress:
    """Every random stream is a function of the seed and these counters."""

    step: int = 0
    data_position: int = 0
    optimizer_updates: int = 0
    skipped_steps: int = 0
    log_bytes: dict[str, int] = field(default_factory=dict)


def save_checkpoint(
    run: RunFolder, progress: Progress, optimizer: Optimizer, tokenizer: Tokenizer, keep: int
) -> None:
    model = optimizer.model
    progress = dataclasses.replace(
        progress, optimizer_updates=optimizer.updates, log_bytes=run.flushed_log_sizes()
    )
    with building_folder(run.checkpoint(progress.step)) as folder:
        save_model(model, tokenizer, folder)
        for kind in MOMENTS:
            write_tensors(
                folder, split_parameters(model.config, optimizer.moments(kind)), stem=f"adam_{kind}"
            )
        write_json(
            folder / "progress.json", {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress)}
        )
    run.prune_checkpoints(keep)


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


def restore_optimizer(checkpoint: Path, progress: Progress, optimizer: Optimizer) -> None:
    for kind in MOMENTS:
        moments = dict(optimizer.moments(kind))
        for name, stored in read_parameters(TensorReader(checkpoint, f"adam_{kind}"), optimizer.model):
            moments[name].copy_(stored)
    optimizer.set_updates(progress.optimizer_updates)
