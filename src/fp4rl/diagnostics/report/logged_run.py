"""A run as a report reads it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fp4rl.diagnostics.report.charts import Rows, colour, known_values
from fp4rl.errors import UsageError
from fp4rl.models.files.kept_bases import WARM_START_RUN
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import METRICS, WARM_START


@dataclass(frozen=True)
class LoggedRun:
    folder: RunFolder
    name: str
    colour: str
    config: dict[str, Any]
    rows: Rows

    @property
    def is_warm_start(self) -> bool:
        return self.config.get("command") == WARM_START

    @property
    def has_gap(self) -> bool:
        return bool(known_values(self.rows, "gap_max_abs").any())

    def names_after(self, prefix: str) -> list[str]:
        """What follows the prefix in the names of its metrics."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def evaluations(self) -> dict[str, Rows]:
        """Rows of `step` and `score` under each set's title. Step 0 is the model before training."""
        found: dict[str, Rows] = {}
        for name in dict.fromkeys([*self.names_after("start_accuracy/"), *self.names_after("accuracy/")]):
            is_reward = name in (*self.names_after("start_reward/"), *self.names_after("reward/"))
            found[f"{'Mean reward' if is_reward else 'Accuracy'} on {name}"] = self._scores(
                f"accuracy/{name}"
            )
        for name in dict.fromkeys([*self.names_after("start_loss/"), *self.names_after("loss/")]):
            found[f"Loss on {name}"] = self._scores(f"loss/{name}")
        if scores := self._scores("accuracy"):
            found["Accuracy on the training problems"] = scores
        return found

    def _scores(self, metric: str) -> Rows:
        scores = []
        for row in self.rows:
            if f"start_{metric}" in row:
                scores.append({"step": row["step"] - 1, "score": row[f"start_{metric}"]})
            if metric in row:
                scores.append({"step": row["step"], "score": row[metric]})
        return scores


def mean(rows: Rows, name: str) -> float:
    values = known_values(rows, name)
    return float(values.mean()) if len(values) else np.nan


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Without the folders that all of them lie in."""
    whole = [path.resolve() for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [str(path.relative_to(shared)) for path in whole]


def read_runs(folders: Sequence[str | Path]) -> list[LoggedRun]:
    sources = [RunFolder(folder) for folder in folders]
    names = _short_names([source.path for source in sources])
    runs = []
    for index, (run, name) in enumerate(zip(sources, names, strict=True)):
        if not run.has_steps() and RunFolder(run.path / WARM_START_RUN).holds_warm_start():
            run = RunFolder(run.path / WARM_START_RUN)
        rows = list(run.rows(METRICS)) if run.path.is_dir() else []
        if not rows or any(type(row.get("step")) is not int for row in rows):
            raise UsageError(f"{run.path} holds no {METRICS} with a step in each row. Name a run's folder.")
        runs.append(LoggedRun(run, name, colour(index), run.read_config(), rows))
    return runs
