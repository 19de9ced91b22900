"""RUN/best: the weights that had the highest held-out score."""

import math
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require
from fp4rl.json_files import read_json, write_json
from fp4rl.models.files.identity import digest_of
from fp4rl.policy import Policy
from fp4rl.policy.checkpoints import write_model
from fp4rl.publishing import link_or_copy, publishing
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import FORMAT_VERSION, METRICS, require_known_version
from fp4rl.tasks.data.fingerprints import data_fingerprint
from fp4rl.train.config import TrainConfig
from fp4rl.train.inputs import Inputs

BEST_FILE = "fp4rl_best.json"
_NEXT = ".best.fp4rl.next"


def measure_of(config: TrainConfig, inputs: Inputs) -> str:
    """A digest of what decides a held-out score, apart from the weights."""
    sets = [
        data_fingerprint([prompt.problem for prompt in prompts]) for prompts in inputs.eval_prompts.values()
    ]
    code = {name: inputs.record["fingerprints"].get(name) for name in ("reward", "tools", "environment")}
    rewards = [name.rpartition(":")[2] for name in inputs.reward.names]
    sampling = [config.eval_samples, float(config.eval_temperature), config.max_new_tokens]
    return digest_of([sorted(sets), code, rewards, list(map(float, config.reward_weights)), sampling])


def held_out_mean(metrics: Mapping[str, Any]) -> float:
    """Each set counts the same."""
    scores = [score for name, score in metrics.items() if name.startswith("accuracy/")]
    return sum(scores) / len(scores)


def start_score(run: RunFolder, sets: Collection[str]) -> float | None:
    """The model's before training, if that was evaluated on all of these sets."""
    first = next(run.rows(METRICS), {})
    scores = [first.get(f"start_accuracy/{name}") for name in sets]
    known = [score for score in scores if score is not None]
    return sum(known) / len(known) if known == scores else None


def finish_move(run: RunFolder) -> None:
    """New weights stay whole beside `best` until they have replaced the old, so that a kill never loses both."""
    waiting = run.path / _NEXT
    if (waiting / BEST_FILE).exists():
        with publishing(run.best, replace=True) as folder:
            shutil.copytree(waiting, folder, copy_function=link_or_copy, dirs_exist_ok=True)
        (waiting / BEST_FILE).unlink()
    shutil.rmtree(waiting, ignore_errors=True)


class BestModel:
    """Every rank makes the same calls.

    The score to beat is stored with the weights, and not in a checkpoint. So it stays true if the run is killed,
    and resumes from an earlier step.
    """

    def __init__(self, run: RunFolder, measure: str) -> None:
        self.place = run.best
        self._run = run
        self._next = run.path / _NEXT
        self._measure = measure
        self.step: int | None = None
        self.score = -math.inf

    def resume(self, allow_changes: bool) -> None:
        paths = [path for folder in (self._next, self.place) if (path := folder / BEST_FILE).exists()]
        if not paths:
            return
        record = read_json(paths[0])
        require_known_version(paths[0], record)
        step, score = record.get("step"), record.get("score")
        is_whole = type(step) is int and isinstance(score, float)
        require(is_whole, f"the score in {paths[0]}", score, "be a number, with its step. Delete that file")
        if record.get("measure") == self._measure:
            self.step, self.score = record["step"], record["score"]
        elif not allow_changes:
            raise UsageError(
                f"{self.place} was chosen by another evaluation, so new scores cannot be compared with it. Undo that "
                "change, or move the folder away. With --allow-changes, the next evaluation replaces it."
            )

    def offer(self, step: int, score: float, policy: Policy, add_card: Callable[[Path], None]) -> None:
        """Keeps the policy's weights if they are better. Of equal ones, the first stays."""
        if not score > self.score:
            return
        record = {"format_version": FORMAT_VERSION, "step": step, "score": score, "measure": self._measure}

        def add_files(folder: Path) -> None:
            add_card(folder)
            write_json(folder / BEST_FILE, record)

        write_model(self._next, policy, add_files=add_files)
        if policy.world.is_writer:
            finish_move(self._run)
        self.step, self.score = step, score
