"""Running a study's arms. Each finished run leaves one small result, which can move between machines."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require, require_choice, required
from fp4rl.evaluation import EvalConfig, Suite, mean_across_sets
from fp4rl.experiments.study.plan import Plan
from fp4rl.models import find_model
from fp4rl.models.tensor_files import read_json
from fp4rl.recipes import get_recipe
from fp4rl.runs import RunFolder
from fp4rl.runs.atomic import write_atomically
from fp4rl.runs.folder import METRICS, json_line
from fp4rl.tasks import PromptSettings
from fp4rl.train import TrainConfig, Trainer, WarmStart
from fp4rl.train.record import FREE_TO_CHANGE

RESULT_VERSION = 1
Result = dict[str, Any]
_CURVES = ("reward", "gap_mean_abs", "gap_p05", "asymmetry_per_length", "gate_share", "entropy", "time_step")
_MOST_RECALLED_PROBLEMS = 2048
_MUST_AGREE = ("start_hash", "data_fingerprint")


def weights_hash(model: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(find_model(model).glob("model*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _settings(config: TrainConfig) -> dict[str, Any]:
    """What decides an arm's result, apart from the seed, the start and the data. Defaults are left out."""
    left_out = (FREE_TO_CHANGE - {"steps", "eval_samples", "eval_temperature"}) | {"model", "seed", "backend"}
    settings = dataclasses.asdict(config).items()
    chosen = {name: v for name, v in settings if name not in left_out and v != getattr(TrainConfig, name)}
    return dict(json.loads(json.dumps(chosen)))


class Study:
    def __init__(self, plan: Plan, notify: Callable[[str], None] = print) -> None:
        self.plan, self.notify = plan, notify
        self.results: dict[tuple[str, int], Result] = {}
        for path in sorted((plan.out / "results").glob("*.json")):
            self._admit(path)

    def _admit(self, path: Path) -> Result | None:
        """The result, if it is new and belongs to one of the arms."""
        result = read_json(path)
        version = result.get("format_version")
        require(version == RESULT_VERSION, f"the format_version of {path}", version, f"be {RESULT_VERSION}")
        arm, seed = str(result.get("arm")), result.get("seed")
        if type(seed) is not int or not {*_MUST_AGREE, "settings", "curves", "accuracy"} <= result.keys():
            raise UsageError(f"{path} is damaged. Delete it, and the study makes it again.")
        if arm not in self.plan.arms:
            self.notify(f"{path} is left out: the study has no arm {arm!r}.")
            return None
        before, now = result["settings"], _settings(self.plan.arms[arm])
        if changed := sorted(name for name in {*before, *now} if before.get(name) != now.get(name)):
            raise UsageError(
                f"{path} was made with another {', '.join(changed)}. Undo that, or use another --out."
            )
        self._require_same_start(result, str(path))
        return result if self.results.setdefault((arm, seed), result) is result else None

    def _require_same_start(self, result: Result, source: str) -> None:
        for other in self.results.values():
            for key in _MUST_AGREE:
                rule = f"be {other[key]!r}, as in the other results: all arms share one start and one set of problems"
                require(
                    result.get(key, other[key]) == other[key], f"the {key} of {source}", result.get(key), rule
                )

    def _store(self, result: Result) -> None:
        path = self.plan.out / "results" / f"{result['arm']}-seed{result['seed']}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json_line(result))
        self.results[result["arm"], result["seed"]] = read_json(path)

    def merge(self, folders: Sequence[str]) -> None:
        """Copy in the results of the same study from other folders."""
        paths = {folder: sorted(Path(folder).expanduser().glob("results/*.json")) for folder in folders}
        for folder, found in paths.items():
            require(bool(found), "merge", folder, "be a study's folder, with results in it")
        for result in [self._admit(path) for found in paths.values() for path in found]:
            if result:
                self._store(result)

    def pending(self, arms: Sequence[str] = (), seeds: Sequence[int] = ()) -> list[tuple[str, int]]:
        for arm in arms:
            require_choice("arms", arm, self.plan.arms)
        wanted = [(arm, seed) for seed in seeds or self.plan.seeds for arm in arms or self.plan.arms]
        return [run for run in dict.fromkeys(wanted) if run not in self.results]

    def warm_start(self) -> WarmStart | None:
        """The warm start, if it has yet to be made."""
        config = self.plan.warm_start
        if config is None or (Path(required("out", config.out)) / "config.json").exists():
            return None
        if self.results:
            raise UsageError(
                f"{config.out} is missing, but results rest on it. Copy it there, or add --model."
            )
        return WarmStart(config, self.notify)

    def trainer(self, arm: str, seed: int) -> Trainer:
        """Resumes a run that was interrupted."""
        config, out = self.plan.arms[arm], self.plan.out / "runs" / f"{arm}-seed{seed}"
        model = required("model", config.model)
        self._require_same_start({"start_hash": weights_hash(model)}, model)
        eval_data, resume = config.eval_data if config.eval_every else (), RunFolder(out).exists()
        own = dataclasses.replace(config, out=str(out), seed=seed, resume=resume, eval_data=eval_data)
        trainer = Trainer(own, self.notify)
        self._require_same_start(trainer.inputs.record, str(config.data))
        return trainer

    def finish(self, arm: str, seed: int, folder: RunFolder, keep_weights: bool = True) -> None:
        """Evaluate a run that has ended, and store its result."""
        config, rows, record = self.plan.arms[arm], list(folder.rows(METRICS)), folder.read_config()
        self._store(
            {
                "format_version": RESULT_VERSION,
                "arm": arm,
                "seed": seed,
                "settings": _settings(config),
                "start_hash": weights_hash(required("model", config.model)),
                **{key: record[key] for key in ("data_fingerprint", "hardware", "versions")},
                "curves": {name: [row.get(name) for row in rows] for name in _CURVES},
                "warnings": [[row["step"], kind] for row in rows for kind in row.get("warnings", ())],
                "measures": "held-out accuracy" if config.eval_data else "recall",
                "accuracy": dict(self._accuracies(config, str(folder.model), seed)),
            }
        )
        if not keep_weights:
            for weights in (folder.model, folder.path / "checkpoints"):
                shutil.rmtree(weights)

    def _accuracies(self, config: TrainConfig, model: str, seed: int) -> Iterator[tuple[str, float]]:
        shared = [field.name for field in dataclasses.fields(PromptSettings)]
        shared += ["max_new_tokens", "device", "backend"]
        base = EvalConfig(
            **{name: getattr(config, name) for name in shared},
            model=model,
            data=config.eval_data or (required("data", config.data),),
            max_problems=None if config.eval_data else _MOST_RECALLED_PROBLEMS,
            samples=config.eval_samples,
            temperature=config.eval_temperature,
            grader="dapo" if config.reward == "dapo" else "math",
            exact=config.exact,
            seed=seed,
        )

        def accuracy(recipe: str) -> float:
            exact = base.exact and (recipe == "auto" or not get_recipe(recipe).obstacle_to_exactness)
            suite = Suite(dataclasses.replace(base, recipe=recipe, exact=exact), lambda _: None)
            return float(
                mean_across_sets([evaluation.summary() for _, evaluation in suite.run()])["accuracy"]
            )

        own, is_bf16 = accuracy("auto"), config.recipes()[1] == get_recipe("bf16")
        yield from {"own": own, "bf16": own if is_bf16 else accuracy("bf16")}.items()
        if is_bf16:
            yield "quantized_after", accuracy(self.plan.quantize_after)
