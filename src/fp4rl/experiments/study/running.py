"""Running a study's arms. Each finished run leaves one small result, which can move between machines."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require, require_choice, required
from fp4rl.experiments.study.contents import (
    earlier_data,
    present_contents,
    require_same_contents,
    weights_hash,
)
from fp4rl.experiments.study.plan import StudyPlan, is_of_first_release
from fp4rl.experiments.study.scoring import final_scores, fingerprint_of_sets
from fp4rl.experiments.study.stored_settings import (
    as_the_first_release_stored,
    deciding_settings,
    settings_of_arm,
)
from fp4rl.json_files import read_json
from fp4rl.models import Decoder, load_model, locate
from fp4rl.models.files.static_scales import read_static_scales
from fp4rl.preparation import KL_BY_STAGE, REPORT_FILE, Preparation, read_report
from fp4rl.preparation.stages import is_as_prepared
from fp4rl.preparation.work import work_path
from fp4rl.publishing import discard, require_writable
from fp4rl.runs import RunFolder
from fp4rl.runs.atomic import write_atomically
from fp4rl.runs.folder import METRICS, json_line
from fp4rl.runs.reproducibility import hardware_name, versions
from fp4rl.tasks.data.fingerprints import data_fingerprint
from fp4rl.train import TrainConfig, Trainer, WarmStart
from fp4rl.train.resolving import resolved, with_stored_choices

RESULT_VERSION = 1
Result = dict[str, Any]
_CURVES = (
    "reward",
    "gap_mean_abs",
    "gap_p05",
    "asymmetry_per_length",
    "gate_share",
    "entropy",
    "kl_to_teacher",
    "response_length",
    "time_sync",
    "time_step",
)
_OF_A_PREPARATION = (*KL_BY_STAGE, "distilled_tokens", "seconds")
_REQUIRED = {"start_hash", "data_fingerprint", "settings", "curves", "accuracy"}
_SUMMARIES = ("summary.md", "summary.json", "summary.png", "accuracy.png")


def _load_masters(model: Path | str, config: TrainConfig) -> Decoder:
    recipe = config.recipes()[1] if config.static_scales else "bf16"
    return load_model(model, recipe, *config.hardware())


def _preparation_figures(folder: Path) -> dict[str, Any]:
    report = read_report(folder)
    return {key: report[key] for key in _OF_A_PREPARATION}


class Study:
    def __init__(self, plan: StudyPlan, notify: Callable[[str], None] = print) -> None:
        self.plan = plan
        self.notify = notify
        self.results: dict[tuple[str, int], Result] = {}
        self._prepared_folders: dict[str, Path] = {}
        for path in sorted((plan.out / "results").glob("*.json")):
            self._admit(path)

    def _admit(self, path: Path) -> Result | None:
        """The result, if it is new and belongs to one of the arms."""
        result = read_json(path)
        version = result.get("format_version")
        require(version == RESULT_VERSION, f"the format_version of {path}", version, f"be {RESULT_VERSION}")
        arm = str(result.get("arm"))
        seed = result.get("seed")
        if type(seed) is not int or not result.keys() >= _REQUIRED:
            raise UsageError(f"{path} is damaged. Delete it, and the study makes it again.")
        if arm not in self.plan.arms:
            self.notify(f"{path} is left out: the study has no arm {arm!r}.")
            return None
        before = result["settings"]
        now = settings_of_arm(self.plan, arm)
        if is_of_first_release(result):
            now = as_the_first_release_stored(now, before)
        if changed := sorted(name for name in {*before, *now} if before.get(name) != now.get(name)):
            raise UsageError(
                f"{path} was made with another {', '.join(changed)}. Undo that, or use another --out."
            )
        self._require_same_contents(result, str(path))
        return result if self.results.setdefault((arm, seed), result) is result else None

    def _require_same_contents(self, contents: Result, source: str) -> None:
        for result in self.results.values():
            require_same_contents(contents, source, result)

    def _require_unchanged(self, downloads: bool) -> None:
        """Refuses results whose start, problems or code are no longer those that the study names."""
        for arm in dict.fromkeys(arm for arm, _ in self.results):
            contents = present_contents(self.plan.arms[arm], downloads)
            contents["fingerprints"] |= earlier_data(self.plan, arm)
            self._require_same_contents(
                contents | {"settings": settings_of_arm(self.plan, arm)}, f"arm {arm}"
            )

    def require_writable(self) -> None:
        out = self.plan.out
        require_writable(out)
        taken = [name for name in _SUMMARIES if (out / name).exists()]
        if taken and not (out / "results").is_dir():
            raise UsageError(
                f"out is {str(out)!r}, but that holds no study, and its {taken[0]} would be lost. Choose another."
            )

    def _contents_of_run(self, arm: str, record: Mapping[str, Any]) -> Result:
        """As they were when the run loaded them. Its own model may be a prepared one, so the study's is named."""
        fingerprints = {
            name: found for name, found in record.get("fingerprints", {}).items() if name != "start"
        }
        fingerprints["model"] = locate(self.plan.arms[arm].model).fingerprint()
        return {
            "settings": settings_of_arm(self.plan, arm),
            "start_hash": self._start_hash,
            "data_fingerprint": record["data_fingerprint"],
            "column_fingerprints": record.get("column_fingerprints", {}),
            "fingerprints": fingerprints | earlier_data(self.plan, arm),
        }

    def _store(self, result: Result) -> None:
        path = self.plan.out / "results" / f"{result['arm']}-seed{result['seed']}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json_line(result))
        self.results[result["arm"], result["seed"]] = read_json(path)

    def merge(self, folders: Sequence[str], downloads: bool = True) -> None:
        """Copy in the results of the same study from other folders. All results must rest on what is here now."""
        paths = {folder: sorted(Path(folder).expanduser().glob("results/*.json")) for folder in folders}
        for folder, found in paths.items():
            require(bool(found), "merge", folder, "be a study's folder, with results in it")
        new = [self._admit(path) for found in paths.values() for path in found]
        self._require_unchanged(downloads)
        for result in filter(None, new):
            self._store(result)

    def pending(self, arms: Sequence[str] = (), seeds: Sequence[int] = ()) -> list[tuple[str, int]]:
        for arm in arms:
            require_choice("arms", arm, self.plan.arms)
        plan = self.plan
        listed = {arm: plan.own_seeds.get(arm, plan.seeds) for arm in arms or plan.arms}
        every_seed = seeds or [seed for own in (plan.seeds, *listed.values()) for seed in own]
        # --seeds may add seeds, except to an arm that lists its own.
        wanted = [
            (arm, seed)
            for seed in every_seed
            for arm, own in listed.items()
            if seed in own or (seeds and arm not in plan.own_seeds)
        ]
        return [run for run in dict.fromkeys(wanted) if run not in self.results]

    def warm_start(self) -> WarmStart | None:
        """The warm start, if it has yet to be made. One that was interrupted resumes."""
        config = self.plan.warm_start
        if config is None or (Path(required("out", config.out)) / "config.json").exists():
            return None
        if self.results:
            raise UsageError(
                f"{config.out} is missing, but results rest on it. Copy it there, or add --model."
            )
        return WarmStart(dataclasses.replace(config, resume_if_exists=True), self.notify)

    def _prepared(self, arm: str) -> Path | None:
        """Arms with the same settings for `prepare` share one model."""
        if (config := self.plan.preparations.get(arm)) is None:
            return None
        if arm not in self._prepared_folders:
            problems = config.load(required("data", config.data), False, lambda _: None).problems
            identity = json.dumps(
                [deciding_settings(config), self._start_hash, data_fingerprint(problems)], sort_keys=True
            )
            name = hashlib.sha256(identity.encode()).hexdigest()[:12]
            self._prepared_folders[arm] = self.plan.out / "prepared" / name
        return self._prepared_folders[arm]

    def lacks_preparation(self, arm: str) -> bool:
        out = self._prepared(arm)
        return out is not None and not (out / REPORT_FILE).exists()

    def preparation(self, arm: str) -> Preparation | None:
        """The arm's preparation, if it has yet to be made. One that was interrupted resumes."""
        out = self._prepared(arm)
        if out is None or not self.lacks_preparation(arm):
            return None
        config = self.plan.preparations[arm]
        self._require_same_contents({"start_hash": self._start_hash}, required("model", config.model))
        resume = RunFolder(work_path(out)).exists()
        return Preparation(dataclasses.replace(config, out=str(out), resume=resume), self.notify)

    @functools.cached_property
    def _start_hash(self) -> str:
        return weights_hash(required("model", next(iter(self.plan.arms.values())).model))

    def _start_of(self, arm: str) -> str:
        """The arm's model, which is prepared now if it has yet to be."""
        config = self.plan.arms[arm]
        self._require_same_contents({"start_hash": self._start_hash}, required("model", config.model))
        final_sets = {"eval_fingerprint": fingerprint_of_sets(config)}
        self._require_same_contents(final_sets, ", ".join(config.eval_data))
        if preparation := self.preparation(arm):
            preparation.prepare()
            del preparation
        if (prepared := self._prepared(arm)) and not is_as_prepared(prepared):
            raise UsageError(
                f"{prepared} was changed after it was made. Delete it, and the study makes it again."
            )
        return str(prepared or config.model)

    def trainer(self, arm: str, seed: int) -> Trainer:
        """Resumes a run that was interrupted."""
        config = self.plan.arms[arm]
        out = self.plan.out / "runs" / f"{arm}-seed{seed}"
        model = self._start_of(arm)
        eval_data = config.eval_data if config.eval_every else ()
        resume = RunFolder(out).exists()
        own = dataclasses.replace(
            config, model=model, out=str(out), seed=seed, resume=resume, eval_data=eval_data
        )
        trainer = Trainer(own, self.notify)
        self._require_same_contents(self._contents_of_run(arm, trainer.inputs.record), f"arm {arm}")
        return trainer

    def finish(
        self,
        arm: str,
        seed: int,
        folder: RunFolder,
        keep_weights: bool = True,
        masters: Decoder | None = None,
        shared_card: bool = False,
        timed_steps: Sequence[int] = (),
    ) -> None:
        """Evaluate a run that has ended, and store its result.

        `masters` stand in for the model in `folder`. The evaluation may change them.
        """
        config = with_stored_choices(self.plan.arms[arm], folder)
        rows = list(folder.rows(METRICS))
        record = folder.read_config()
        if masters is None:
            masters = _load_masters(folder.path, config)
            read_static_scales(folder.result(masters.lora is not None), masters)
        of_run = {
            **self._contents_of_run(arm, record),
            **{key: record[key] for key in ("hardware", "versions")},
            "shared_card": shared_card,
            "timed_steps": list(timed_steps),
            "kl_from_bf16": rows[0].get("kl_from_bf16"),
            "curves": {name: [row.get(name) for row in rows] for name in _CURVES},
            "warnings": [[row["step"], kind] for row in rows for kind in row.get("warnings", ())],
        }
        if prepared := self._prepared(arm) or (config.prepare != "none" and folder.prepared):
            of_run["preparation"] = _preparation_figures(prepared)
        self._evaluate(arm, seed, masters, config, of_run)
        if not keep_weights:
            discard(folder.result(masters.lora is not None))
            folder.discard_checkpoints()
            folder.discard_prepared()

    def evaluate_start(self, arm: str, seed: int) -> None:
        """Store the result of an arm without steps."""
        start = self._start_of(arm)
        config = resolved(dataclasses.replace(self.plan.arms[arm], model=start))
        contents = self._contents_of_run(arm, present_contents(self.plan.arms[arm], downloads=True))
        self._require_same_contents(contents, f"arm {arm}")
        masters = _load_masters(start, config)
        read_static_scales(locate(start).files, masters)
        of_run = contents | {
            "hardware": hardware_name(masters.device),
            "versions": versions(),
            "curves": {name: [] for name in _CURVES},
            "warnings": [],
        }
        if prepared := self._prepared(arm):
            of_run["preparation"] = _preparation_figures(prepared)
        self._evaluate(arm, seed, masters, config, of_run)

    def _evaluate(self, arm: str, seed: int, masters: Decoder, config: TrainConfig, of_run: Result) -> None:
        result = {
            "format_version": RESULT_VERSION,
            "arm": arm,
            "seed": seed,
            "eval_fingerprint": fingerprint_of_sets(config),
            "measures": "held-out accuracy" if config.eval_data else "recall",
        }
        scores = final_scores(masters, config, seed, self.plan.quantize_after, self.plan.final)
        self._store(result | of_run | scores)
