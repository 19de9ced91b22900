"""OUT.unfinished: a preparation's samples, measurements and checkpoints, until its model is written."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.json_files import read_json
from fp4rl.models.automatic import name_of_stored
from fp4rl.models.files.hub import holds_adapter
from fp4rl.models.settings import absolute
from fp4rl.policy.settings import HARDWARE_SETTINGS
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.moved_weights import BASE, MasterFiles
from fp4rl.publishing import discard
from fp4rl.recipes import get_recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.atomic import LOCK
from fp4rl.runs.folder import METRICS, ROLLOUTS, SAMPLES
from fp4rl.runs.progress import Progress, last_checkpoint

RECORDING = "teacher.states"
MASTERS = "masters"
# These change no result. The data is compared by its contents.
_FREE_TO_CHANGE = {"out", "resume", "other_columns", "save_every", "allow_other_base"} | HARDWARE_SETTINGS


def _holds_preparation(folder: Path) -> bool:
    with contextlib.suppress(UsageError):
        return "preparation" in read_json(folder / "config.json")
    # One whose record is damaged, or that died before writing it.
    return (folder / LOCK).exists() and not (folder / SAMPLES).exists()


def work_path(out: Path) -> Path:
    """Beside `out`, unless that name is taken or `out` exists, which may be a volume with no room around it."""
    beside = out.with_name(f"{out.name}.unfinished")
    if _holds_preparation(beside) or not (out.exists() or beside.exists()):
        return beside
    return out / ".fp4rl.unfinished"


def with_stored_choices(config: PrepareConfig, out: Path) -> PrepareConfig:
    """A preparation that resumes keeps its recipe, its cache and its rate, unless others are given."""
    work = RunFolder(work_path(out))
    before = work.read_config().get("preparation") if config.resume and work.exists() else None
    if not isinstance(before, dict) or not isinstance(before.get("recipe"), dict):
        return config
    if config.lr is None:
        config = dataclasses.replace(config, lr=before.get("lr"))
    ((name, recipe),) = before["recipe"].items()
    if config.recipe not in ("auto", name):
        return config
    cache = config.kv_cache or before.get("kv_cache")
    return dataclasses.replace(config, recipe=name_of_stored(get_recipe(recipe)), kv_cache=cache)


def _deciding_settings(config: PrepareConfig, data_fingerprint: str) -> dict[str, Any]:
    """As JSON, with the automatic choices made."""
    settings = {
        name: value for name, value in dataclasses.asdict(config).items() if name not in _FREE_TO_CHANGE
    }
    _, backend = config.hardware()
    settings |= {
        "model": absolute(config.model),
        "data": data_fingerprint,
        "recipe": {config.recipe: dataclasses.asdict(get_recipe(config.recipe))},
        "kv_cache": config.with_cache().kv_cache,
        "backend": backend.name,
    }
    return dict(json.loads(json.dumps(settings)))


class WorkFolder(RunFolder):
    def __init__(
        self, out: Path, config: PrepareConfig, data_fingerprint: str, model_fingerprint: Future[str] | None
    ) -> None:
        """A dry run has no fingerprint of the model."""
        super().__init__(work_path(out))
        self._resume = config.resume
        self._deciding = _deciding_settings(config, data_fingerprint)
        self._model_fingerprint = model_fingerprint

    def checkpoint_to_resume(self, notify: Callable[[str], None]) -> Path | None:
        """None if the preparation starts from the beginning."""
        if not self.exists():
            if self._resume:
                raise UsageError(f"resume is true, but {self.path} holds no preparation. Remove --resume.")
            self.require_new()
            return None
        # Without a checkpoint there is nothing to lose, and a mended command may simply start again.
        if not self.checkpoints():
            self._stored("preparation")
            if self._resume:
                notify("The preparation has no checkpoint yet, so it starts again.")
            return None
        if not self._resume:
            raise UsageError(
                f"{self.path} holds an unfinished preparation. Add --resume, or delete that folder."
            )
        before = self._stored("preparation")
        now = self._deciding
        if self._model_fingerprint and (model := self.read_config().get("model_fingerprint")):
            before = before | {"model": model}
            now = now | {"model": self._model_fingerprint.result()}
        elif holds_adapter(self.checkpoints()[-1]) and not (self.path / BASE).exists():
            # An older record has only the model's place, but an adapter checks its base when it is loaded.
            now = now | {"model": before.get("model")}
        if changed := [name for name, value in now.items() if before.get(name, value) != value]:
            raise UsageError(f"resuming would alter the preparation's {', '.join(changed)}. Undo that.")
        return last_checkpoint(self)

    def _stored(self, key: str) -> dict[str, Any]:
        if not isinstance(stored := self.read_config().get(key), dict):
            raise UsageError(
                f"{self.path} is damaged or holds something else. Move it away, or use another --out."
            )
        return stored

    def stored_report(self) -> dict[str, Any]:
        return self._stored("report")

    def store_report(self, report: dict[str, Any]) -> None:
        """Call it before the first checkpoint, which resumes only with the model that this records."""
        model = self._model_fingerprint.result() if self._model_fingerprint else None
        self.write_config({"preparation": self._deciding, "model_fingerprint": model, "report": report})

    @contextlib.contextmanager
    def claimed(self, progress: Progress) -> Iterator[None]:
        try:
            self.lock_at(self.checkpoint(progress.step) if progress.step else None)
            if not progress.step:
                self.write_config({"preparation": self._deciding, "report": {}})
            self.rewind_logs(progress.log_bytes)
            yield
        finally:
            self.unlock()

    def discard(self) -> None:
        self.discard_checkpoints()
        discard(self.path / BASE)
        MasterFiles(self.path / MASTERS).clear()
        for name in (METRICS, ROLLOUTS, RECORDING, "config.json", LOCK):
            (self.path / name).unlink(missing_ok=True)
        discard(self.path)
