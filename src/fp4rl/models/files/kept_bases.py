"""RUN/bases: the versions of a run's model that adapters were trained on, which outlive resumes and pruning."""

import shutil
import warnings
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.models.files.identity import TRAINING_STATE, Base, digest_of
from fp4rl.publishing import is_model_file, link_or_copy, publishing

BASES = "bases"
WARM_START_RUN = "run"
"""A warm start's model lies in OUT itself, and its run in this folder within."""


def _run_of(folder: Path) -> Path | None:
    """A folder within a run may be gone, so its path decides. verl's checkpoints lie in global_step_N."""
    if folder.match("checkpoints/step-*") or folder.match("global_step_*/actor"):
        return folder.parents[1]
    if (folder / WARM_START_RUN / "checkpoints").is_dir():
        return folder / WARM_START_RUN
    return folder.parent if folder.name in ("model", "prepared", "best") else None


def _is_replaced_by_its_run(folder: Path) -> bool:
    marks = (folder / "progress.json", folder.parent / "metrics.jsonl", folder.parent / "checkpoints")
    return any(mark.exists() for mark in marks)


def kept_place(folder: Path, files: dict[str, str]) -> Path | None:
    """Where the run that `folder` is part of would keep it, when it had these files."""
    run = _run_of(folder)
    return run / BASES / digest_of(files) if run else None


def _link_files(folder: Path, place: Path) -> None:
    for path in folder.iterdir():
        if not is_model_file(path.name) or path.name.startswith(TRAINING_STATE):
            continue
        if path.suffix == ".safetensors":
            link_or_copy(path, place / path.name)
        else:
            shutil.copyfile(path, place / path.name)


def kept(base: Base) -> Base:
    """The same base, in a place that its run leaves alone. One that is no part of a run stays where it is."""
    return keep(base) if _is_replaced_by_its_run(base.folder.resolve()) else base


def keep(base: Base) -> Base:
    """As kept(), for one that is about to be replaced."""
    folder = base.folder.resolve()
    place = kept_place(folder, base.files)
    if place is None:
        return base
    try:
        if not place.exists():
            with publishing(place, waits=True) as scratch:
                _link_files(folder, scratch)
    except UsageError as error:
        # Another rank may have been first.
        if not place.exists():
            warnings.warn(
                f"{folder} cannot be kept for its adapters ({error}). Copy it before its run goes on.",
                stacklevel=2,
            )
            return base
    return base._replace(name=str(place), folder=place)


def is_kept_from(base: Path, model: Path) -> bool:
    """Whether `model` is the run that keeps `base`, or a part of that run."""
    return base.parent.name == BASES and base.parents[1] in (model, _run_of(model))
