"""A checkpoint: a Hugging Face model folder or an adapter's, plus Adam's moments and the run's position.

Every rank makes the same calls. The files hold whole tensors, so any number of ranks can resume from them.
"""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require_setting
from fp4rl.models import save_model
from fp4rl.models.adapters.files import read_like
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.hub import ADAPTER_FILE, holds_adapter
from fp4rl.models.files.kept_bases import is_kept_from
from fp4rl.models.files.parameters import read_parameters, split_parameters
from fp4rl.models.files.source import named_base, names_adapter
from fp4rl.models.files.static_scales import SCALES_FILE
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.objectives.triage import GateCalibration
from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.optimizer import MOMENTS, Optimizer
from fp4rl.policy.settings import PolicySettings
from fp4rl.publishing import publishing
from fp4rl.recipes import Recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.progress import PROGRESS_FILE, Progress, damaged_file, write_progress
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Sampler


class State(Protocol):
    """What a checkpoint keeps of a Policy."""

    masters: MasterWeights
    sampler: Sampler
    tokenizer: Tokenizer | None
    optimizer: Optimizer
    calibration: GateCalibration


def tokenizer_of(policy: State) -> Tokenizer:
    if policy.tokenizer is None:
        raise UsageError("this policy was built without a tokenizer, which stop texts and saving need.")
    return policy.tokenizer


def write_model_files(folder: Path, policy: State, compact: bool = False) -> None:
    """Straight into `folder`, for a caller that adds files of its own."""
    masters = policy.masters
    whole = masters.whole(masters.parameters.items())
    save_model(
        masters.model, tokenizer_of(policy), folder, whole, masters.sampler_model.recipe, compact=compact
    )
    policy.sampler.save_drafter(folder)


def _send_to_writer(masters: MasterWeights, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for _ in masters.whole(tensors):
        pass


def write_model(
    place: Path, policy: State, replace: bool = False, add_files: Callable[[Path], None] = lambda _: None
) -> None:
    """The writer calls `add_files` with the folder, before that moves into place."""
    masters = policy.masters
    if masters.world.is_writer:
        with publishing(place, replace) as folder:
            write_model_files(folder, policy)
            add_files(folder)
    else:
        _send_to_writer(masters, masters.parameters.items())


def write_checkpoint(place: Path, progress: Progress, policy: State, replace: bool = False) -> None:
    masters = policy.masters
    optimizer = policy.optimizer
    if not masters.world.is_writer:
        _send_to_writer(masters, masters.parameters.items())
        for kind in optimizer.kinds:
            _send_to_writer(masters, optimizer.moments(kind))
        return
    with publishing(place, replace) as folder:
        write_model_files(folder, policy, compact=True)
        for kind in optimizer.kinds:
            moments = masters.whole(optimizer.moments(kind))
            if masters.model.lora is None:
                moments = split_parameters(masters.model.config, moments)
            write_tensors(folder, moments, stem=f"adam_{kind}")
        if policy.calibration.updates:
            gate = {"depths": policy.calibration.depths, "updates": torch.tensor(policy.calibration.updates)}
            write_tensors(folder, gate.items(), stem="gate")
        write_progress(folder, dataclasses.replace(progress, optimizer_updates=optimizer.updates))


def add_checkpoint(run: RunFolder, progress: Progress, policy: State, keep: int) -> None:
    """A run's next one, after which it keeps the last `keep`."""
    is_writer = policy.masters.world.is_writer
    if is_writer:
        progress = dataclasses.replace(progress, log_bytes=run.flushed_log_sizes())
    write_checkpoint(run.checkpoint(progress.step), progress, policy, replace=True)
    if is_writer:
        run.prune_checkpoints(keep)


def model_as_it_began(model: str | None, checkpoint: Path | None) -> str | None:
    """The version that a checkpoint's adapters began on, if `model` is another run, which may have gone on since."""
    if not model or names_adapter(model) or not checkpoint or not (checkpoint / ADAPTER_FILE).exists():
        return model
    base = Path(named_base(checkpoint))
    return str(base) if base.is_dir() and is_kept_from(base, Path(model)) else model


def resync(policy: State, seed: int, step: int) -> None:
    """Loading has quantized the weights already, but not with the random numbers of this step's sync."""
    with seeded(seed, step, "sync"):
        policy.masters.sync()


def conflicting_recipe(checkpoint: Path, ours: Recipe) -> Recipe | None:
    """The checkpoint's recipe, if it differs from `ours` in more than its name."""
    theirs = stored_recipe(checkpoint)
    if theirs and dataclasses.replace(theirs, name=ours.name) != ours:
        return theirs
    return None


def require_whole_checkpoint(checkpoint: Path) -> None:
    if not (checkpoint / PROGRESS_FILE).exists():
        raise UsageError(
            f"resume is {str(checkpoint)!r}, but that holds no optimizer's state. Save with optimizer=True, or give "
            "the folder as the model to start anew from its weights."
        )
    if damaged := damaged_file(checkpoint):
        raise UsageError(f"{damaged} is missing or damaged. Restore it, or resume from another folder.")


def require_resumable(checkpoint: Path, settings: PolicySettings) -> None:
    """Refuses settings that would not continue it."""
    as_saved = f"be as it was for {checkpoint}"
    wants_adapters = bool(settings.lora_rank or settings.adapter)
    require_setting(settings, "lora_rank", holds_adapter(checkpoint) or not wants_adapters, as_saved)
    has_moments = any(checkpoint.glob(f"adam_{MOMENTS[0]}.*"))
    require_setting(settings, "optimizer", has_moments == (settings.optimizer == "adamw"), as_saved)
    has_scales = (checkpoint / SCALES_FILE).exists()
    require_setting(settings, "static_scales", settings.static_scales or not has_scales, as_saved)
    _, ours = settings.recipes()
    if theirs := conflicting_recipe(checkpoint, ours):
        raise UsageError(
            f"recipe is {ours.name!r} with a cache in {ours.kv_cache}, but {checkpoint} was trained in "
            f"{theirs.name!r} with one in {theirs.kv_cache}. Use those, or give the folder as the model to start anew."
        )


def read_training_state(checkpoint: Path, progress: Progress, policy: State) -> None:
    """The optimizer's and the gate's."""
    masters = policy.masters
    for kind in policy.optimizer.kinds:
        moments = dict(policy.optimizer.moments(kind))
        reader = TensorReader(checkpoint, f"adam_{kind}")
        stored = read_like(reader, moments) if masters.model.lora else read_parameters(reader, masters.model)
        for name, whole in stored:
            moments[name].copy_(masters.part(name, whole))
    policy.optimizer.set_updates(progress.optimizer_updates)
    if (checkpoint / "gate.safetensors").exists():
        reader = TensorReader(checkpoint, "gate")
        policy.calibration = GateCalibration(reader.read("depths"), int(reader.read("updates", ())))
