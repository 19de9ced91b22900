"""A study's figures, with their spread over seeds and over problems."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fp4rl.diagnostics.report.charts import moving_average
from fp4rl.evaluation.accuracy import Z_95
from fp4rl.experiments.study.plots import accuracy_figure, curves_figure
from fp4rl.experiments.study.running import Result, Study
from fp4rl.experiments.study.scoring import GREEDY
from fp4rl.experiments.study.tables import tables
from fp4rl.runs.atomic import write_atomically
from fp4rl.runs.folder import json_line

# A run has declined if its reward ends this far below its peak, and by more than its noise explains.
_DECLINE, _STANDARD_ERRORS = 0.05, 4.0
_SPREAD_OVER_SEEDS = (
    "final_reward",
    "peak_reward",
    "gap_mean_abs",
    "gate_share",
    "minutes",
    "final_entropy",
    "final_length",
)


class Outcome(NamedTuple):
    final_reward: float
    peak_reward: float
    decline_step: int | None
    """The step by which the fall from the peak had become a decline."""


def _curve(result: Result, name: str) -> np.ndarray:
    """Empty if the result is older than that curve."""
    return np.array(result["curves"].get(name, ()), dtype=float)


def outcome(rewards: np.ndarray) -> Outcome:
    """Final and peak are means over a tenth of the steps."""
    if np.isnan(rewards).all():
        return Outcome(np.nan, np.nan, None)
    window = max(len(rewards) // 10, 1)
    smooth = moving_average(rewards, window)[window - 1 :]
    peak = int(np.nan_to_num(smooth, nan=-np.inf).argmax())
    # A single change has no spread, so nothing tells it from noise.
    noise = np.nanstd(np.diff(rewards)) / np.sqrt(window) if len(rewards) > 2 else np.inf
    fallen = smooth[peak:] < smooth[peak] - max(_DECLINE, _STANDARD_ERRORS * noise)
    return Outcome(smooth[-1], smooth[peak], peak + int(fallen.argmax()) + window if fallen[-1] else None)


def _mean(values: np.ndarray) -> float:
    """NaN for no values, as in an arm without steps."""
    return float(np.nanmean(values)) if len(values) else np.nan


def _run_figures(result: Result) -> dict[str, Any]:
    found = outcome(_curve(result, "reward"))
    means = {name: _mean(_curve(result, name)) for name in ("gap_mean_abs", "gate_share")}
    first_warning = min((step for step, _ in result["warnings"]), default=None)
    minutes = _seconds(result) / 60
    about = {"seed": result["seed"], "minutes": minutes, "first_warning": first_warning}
    for name, logged in {"final_entropy": "entropy", "final_length": "response_length"}.items():
        curve = _curve(result, logged)
        about[name] = _mean(curve[-max(len(curve) // 10, 1) :])
    return about | found._asdict() | means | dict(result["accuracy"])


def results_by_arm(study: Study) -> dict[str, list[Result]]:
    grouped = {
        arm: [r for (name, _), r in sorted(study.results.items()) if name == arm] for arm in study.plan.arms
    }
    return {arm: results for arm, results in grouped.items() if results}


def _by_problem(results: Sequence[Result], name: str) -> list[np.ndarray]:
    """For each set, every problem's score as a mean over seeds. Empty if a result does not have them."""
    by_seed = [result.get("right", {}).get(name) for result in results]
    return [np.mean(scores, 0) for scores in zip(*by_seed, strict=True)] if all(by_seed) else []


def _over_problems(sets: Sequence[np.ndarray]) -> dict[str, Any]:
    """The mean of the sets' means, with a normal 95% interval."""
    mean = float(np.mean([scores.mean() for scores in sets]))
    reach = Z_95 * float(np.sqrt(sum(scores.var() / max(len(scores) - 1, 1) for scores in sets))) / len(sets)
    return {"mean": mean, "interval": [mean - reach, mean + reach]}


def _beside(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> dict[str, Any]:
    """Our figure, and its paired difference from `theirs`, if there are any."""
    own = _over_problems(ours)
    # Shares of right answers. A task's own rewards may lie anywhere.
    if all(0 <= scores.min() <= scores.max() <= 1 for scores in ours):
        own["interval"] = np.clip(own["interval"], 0, 1).tolist()
    if theirs:
        own["difference"] = _over_problems([a - b for a, b in zip(ours, theirs, strict=True)])
    return own


def _intervals(results: Sequence[Result], name: str, baseline: Sequence[Result]) -> dict[str, Any]:
    ours = _by_problem(results, name)
    theirs_name = GREEDY * name.startswith(GREEDY) + "own"
    theirs = _by_problem(baseline, theirs_name)
    if not ours:
        return {}
    if list(map(len, ours)) != list(map(len, theirs)) or (results, name) == (baseline, theirs_name):
        theirs = []
    by_set = [_beside([scores], theirs[place : place + 1]) for place, scores in enumerate(ours)]
    if all("tokens" in result for result in results):
        lengths = np.mean([result["tokens"][name] for result in results], 0)
        by_set = [figure | {"tokens": float(length)} for figure, length in zip(by_set, lengths, strict=True)]
    return _beside(ours, theirs) | {"by_set": by_set}


def _seconds(result: Result) -> float:
    times = _curve(result, "time_step")
    timed = times[np.array(result["timed_steps"]) - 1] if result.get("timed_steps") else times
    return float(timed.mean() * len(times)) if len(times) else 0.0


def _costs(results: Sequence[Result]) -> dict[str, float | None]:
    """From the steps that had their card to themselves."""
    alone = [result for result in results if result.get("timed_steps") or not result.get("shared_card")]
    steps = list(map(_seconds, alone))
    prepared = [sum(result["preparation"]["seconds"].values()) for result in alone if "preparation" in result]
    both = {"seconds": steps, "preparation_seconds": prepared}
    return {name: float(np.mean(values)) if values else None for name, values in both.items()}


def _arm_row(arm: str, results: Sequence[Result], baseline: Sequence[Result]) -> dict[str, Any]:
    runs = list(map(_run_figures, results))
    declined = [run for run in runs if run["decline_step"]]
    row = {
        "arm": arm,
        "runs": runs,
        "declined": len(declined),
        "warned_before_decline": sum(
            (run["first_warning"] or np.inf) < run["decline_step"] for run in declined
        ),
        "warned_while_healthy": sum(bool(run["first_warning"]) for run in runs if not run["decline_step"]),
    }
    accuracies = [name for name in results[0]["accuracy"] if all(name in run for run in runs)]
    for name in (*_SPREAD_OVER_SEEDS, *accuracies):
        values = [run[name] for run in runs]
        spread = float(np.std(values, ddof=1)) if len(runs) > 1 else None
        row[name] = {"mean": float(np.mean(values)), "sd": spread} | _intervals(results, name, baseline)
    return row | _costs(results)


def summarize(study: Study) -> dict[str, Any]:
    results = list(study.results.values())
    by_arm = results_by_arm(study)
    rows = []
    for arm, runs in by_arm.items():
        baseline = study.plan.baselines.get(arm, next(iter(by_arm)))
        rows.append(_arm_row(arm, runs, by_arm.get(baseline, [])) | {"baseline": baseline})
    return {
        "start_hash": results[0]["start_hash"],
        "measures": " or ".join(sorted({result["measures"] for result in results})),
        "sets": next((result["sets"] for result in results if "sets" in result), []),
        "hardware": sorted({result["hardware"] for result in results}),
        "arms": rows,
    }


def write_summary(study: Study) -> dict[str, Any]:
    """Writes summary.json, summary.md and summary.png, and with held-out problems accuracy.png."""
    summary = summarize(study)
    by_arm = results_by_arm(study)
    out = study.plan.out
    pages = [
        f"{title}\n\n"
        + "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, ["---"] * len(headers), *lines))
        for title, (headers, lines) in tables(summary).items()
    ]
    write_atomically(out / "summary.md", "\n".join(pages))
    write_atomically(out / "summary.json", json_line(summary))
    curves_figure(by_arm).savefig(out / "summary.png", dpi=110)
    if figure := accuracy_figure(by_arm, summary):
        figure.savefig(out / "accuracy.png", dpi=110)
    return summary
