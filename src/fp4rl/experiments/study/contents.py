"""What a study's results rest on, by content: the start, the problems, the code and the teacher."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp4rl.errors import UsageError, require
from fp4rl.experiments.study.plan import StudyPlan
from fp4rl.experiments.study.scoring import fingerprint_of_sets
from fp4rl.models import locate
from fp4rl.models.files.identity import checksums, digest_of
from fp4rl.tasks.code_fingerprints import CODE_SETTINGS, code_fingerprints, named_code_in
from fp4rl.tasks.data.fingerprints import column_fingerprints, data_fingerprint
from fp4rl.tasks.data.sources import files_of, source_list
from fp4rl.tasks.task import Task
from fp4rl.train import TrainConfig

_SHARED_BY_ALL_ARMS = ("start_hash", "data_fingerprint", "eval_fingerprint")


def weights_hash(model: str) -> str:
    source = locate(model)
    found = list(checksums(source.base, sorted(source.base.glob("model*.safetensors"))).values())
    if source.adapter:
        found += checksums(source.adapter, sorted(source.adapter.glob("*.safetensors"))).values()
    return hashlib.sha256(bytes.fromhex("".join(found))).hexdigest()[:16]


def _is_folder_with_model(name: str | None) -> bool:
    """A warm start's folder may be there before its model is."""
    with contextlib.suppress(UsageError):
        return bool(name and Path(name).expanduser().is_dir() and locate(name, weights=False))
    return False


def _is_data_here(source: str, downloads: bool) -> bool:
    if source.startswith(("hub:", "gym:")):
        return downloads
    return source.partition(":")[0] == "arithmetic" or bool(files_of(source))


def _is_code_here(config: TrainConfig) -> bool:
    names = (name for field in CODE_SETTINGS for name in named_code_in(field, getattr(config, field)))
    places = (name if name.endswith(".py") else name.rpartition(":")[0] for name in names)
    return all(Path(place).exists() for place in places if place.endswith(".py"))


def present_contents(config: TrainConfig, downloads: bool) -> dict[str, Any]:
    """An arm's, under a result's keys. What is not on this machine is left out, so that results can be read anywhere.

    With `downloads`, data from elsewhere counts as being here.
    """
    has_code = _is_code_here(config)
    fingerprints = code_fingerprints(config) if has_code else {}
    found: dict[str, Any] = {"fingerprints": fingerprints}
    for field in ("model", "teacher"):
        if _is_folder_with_model(getattr(config, field)):
            fingerprints[field] = locate(getattr(config, field)).fingerprint()
    if config.model and "model" in fingerprints:
        found["start_hash"] = weights_hash(config.model)
    if has_code and config.data and all(_is_data_here(name, downloads) for name in source_list(config.data)):
        # The rewards decide how the rows are read.
        with contextlib.closing(Task(config, lambda _: None)) as task:
            problems = task.load(config, config.data).problems
        found["data_fingerprint"] = data_fingerprint(problems)
        found["column_fingerprints"] = column_fingerprints(problems)
    if all(_is_data_here(name, downloads) for name in config.eval_data):
        found["eval_fingerprint"] = fingerprint_of_sets(config)
    return found


def earlier_data(plan: StudyPlan, arm: str) -> dict[str, str]:
    """Fingerprints of the files that the arm's start was made from, unless the arm trains on them too."""
    stages = {"warm start's data": plan.warm_start, f"data that prepared {arm}": plan.preparations.get(arm)}
    found = {}
    for name, config in stages.items():
        if config and config.data and config.data != plan.arms[arm].data:
            paths = [path for source in source_list(config.data) for path in files_of(source)]
            sums = [checksum for path in paths for checksum in checksums(path.parent, [path]).values()]
            if sums:
                found[name] = sums[0][:16] if len(sums) == 1 else digest_of(sums)
    return found


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any], key: str) -> list[str]:
    """Older results lack some of these, which then count as equal."""
    mine, others = ours.get(key) or {}, theirs.get(key) or {}
    return [name for name in mine if others.get(name, mine[name]) != mine[name]]


def require_same_contents(ours: Mapping[str, Any], source: str, result: Mapping[str, Any]) -> None:
    """`ours` is another result, or what one would rest on. `source` names it."""
    run = f"arm {result['arm']}, seed {result['seed']}"
    for key in _SHARED_BY_ALL_ARMS:
        if ours.get(key) and result.get(key):
            rule = f"be {result[key]!r}, as in {run}: all arms share one start and one set of problems"
            require(ours[key] == result[key], f"the {key} of {source}", ours[key], rule)
    # Arms may name different rewards or teachers, but one name must mean one thing.
    changed = [
        name
        for name in _differing(ours, result, "fingerprints")
        if ours["settings"].get(name) == result["settings"].get(name)
    ]
    if ours.get("settings", {}).get("reward") == result["settings"].get("reward"):
        changed += [f"column {name}" for name in _differing(ours, result, "column_fingerprints")]
    if changed:
        raise UsageError(
            f"the {', '.join(changed)} of {source} has other contents than in {run}. Undo that, or use another --out."
        )
