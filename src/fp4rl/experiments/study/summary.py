"""A study's table and plots, with the spread over seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fp4rl.diagnostics.report.charts import colour, moving_average, tidy_axes
from fp4rl.experiments.study.running import Result, Study
from fp4rl.runs.atomic import write_atomically
from fp4rl.runs.folder import json_line

# A run has declined if its reward ends this far below its peak, and by more than its noise explains.
_DECLINE, _STANDARD_ERRORS = 0.05, 4.0
_PLOTTED = {
    "reward": "Reward",
    "gap_mean_abs": "Mean |gap|",
    "gate_share": "Share of tokens gated",
    "entropy": "Entropy",
}
_COLUMNS = {
    "final_reward": ("Final reward", ".3f"),
    "peak_reward": ("Peak reward", ".3f"),
    "gap_mean_abs": ("Mean gap", ".3f"),
    "gate_share": ("Gated", ".2%"),
    "minutes": ("Minutes", ".1f"),
    "own": ("{}, own precision", ".3f"),
    "bf16": ("{}, BF16", ".3f"),
    "quantized_after": ("Quantized afterwards", ".3f"),
}


class Outcome(NamedTuple):
    final_reward: float
    peak_reward: float
    decline_step: int | None
    """The step by which the fall from the peak had become a decline."""


def _curve(result: Result, name: str) -> np.ndarray:
    return np.array(result["curves"][name], dtype=float)


def outcome(rewards: np.ndarray) -> Outcome:
    """Final and peak are means over a tenth of the steps."""
    window = max(len(rewards) // 10, 1)
    smooth = moving_average(rewards, window)[window - 1 :]
    peak = int(np.nan_to_num(smooth, nan=-np.inf).argmax())
    # A single change has no spread, so nothing tells it from noise.
    noise = np.nanstd(np.diff(rewards)) / np.sqrt(window) if len(rewards) > 2 else np.inf
    fallen = smooth[peak:] < smooth[peak] - max(_DECLINE, _STANDARD_ERRORS * noise)
    return Outcome(smooth[-1], smooth[peak], peak + int(fallen.argmax()) + window if fallen[-1] else None)


def _run_figures(result: Result) -> dict[str, Any]:
    found = outcome(_curve(result, "reward"))
    means = {name: np.nanmean(_curve(result, name)) for name in ("gap_mean_abs", "gate_share")}
    first_warning = min((step for step, _ in result["warnings"]), default=None)
    minutes = _curve(result, "time_step").sum() / 60
    about = {"seed": result["seed"], "minutes": minutes, "first_warning": first_warning}
    return about | found._asdict() | means | dict(result["accuracy"])


def _by_arm(study: Study) -> dict[str, list[Result]]:
    grouped = {
        arm: [r for (name, _), r in sorted(study.results.items()) if name == arm] for arm in study.plan.arms
    }
    return {arm: results for arm, results in grouped.items() if results}


def _arm_row(arm: str, results: Sequence[Result]) -> dict[str, Any]:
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
    for name in (name for name in _COLUMNS if name in runs[0]):
        values = [run[name] for run in runs]
        spread = float(np.std(values, ddof=1)) if len(runs) > 1 else None
        row[name] = {"mean": float(np.mean(values)), "sd": spread}
    return row


def summarize(study: Study) -> dict[str, Any]:
    results = list(study.results.values())
    return {
        "start_hash": results[0]["start_hash"],
        "measures": " or ".join(sorted({result["measures"] for result in results})),
        "hardware": sorted({result["hardware"] for result in results}),
        "arms": [_arm_row(arm, runs) for arm, runs in _by_arm(study).items()],
    }


def table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Each cell is the mean ± the standard deviation over seeds."""

    def cell(value: dict[str, Any] | None, form: str) -> str:
        spread = "" if not value or value["sd"] is None else f" ± {value['sd']:{form}}"
        return f"{value['mean']:{form}}{spread}" if value else ""

    counts = {
        "declined": "Declined",
        "warned_before_decline": "Warned first",
        "warned_while_healthy": "False alarms",
    }
    titles = [title.format(summary["measures"].capitalize()) for title, _ in _COLUMNS.values()]
    lines = [
        [
            *(row["arm"], str(len(row["runs"]))),
            *(cell(row.get(name), form) for name, (_, form) in _COLUMNS.items()),
            *(str(row[name]) for name in counts),
        ]
        for row in summary["arms"]
    ]
    return ["Arm", "Seeds", *titles, *counts.values()], lines


def _plot(study: Study) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(2, 2).flat, _PLOTTED.items(), strict=True):
        for index, (arm, results) in enumerate(_by_arm(study).items()):
            curves = [_curve(result, name) for result in results]
            smooth = np.stack([moving_average(curve, max(len(curve) // 10, 1)) for curve in curves])
            steps = np.arange(1, smooth.shape[1] + 1)
            axes.plot(
                steps, smooth.mean(0), color=colour(index), label=f" {arm}" if name == "reward" else None
            )
            axes.fill_between(
                steps, smooth.min(0), smooth.max(0), color=colour(index), alpha=0.15, linewidth=0
            )
        tidy_axes(axes, title, "Step")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Trailing means over a tenth of the steps. Bands span the seeds", fontsize=10)
    return figure


def write_summary(study: Study) -> dict[str, Any]:
    """Writes summary.json, summary.md and summary.png."""
    summary, out = summarize(study), study.plan.out
    headers, lines = table(summary)
    markdown = "".join(f"| {' | '.join(cells)} |\n" for cells in (headers, ["---"] * len(headers), *lines))
    write_atomically(out / "summary.md", markdown)
    write_atomically(out / "summary.json", json_line(summary))
    _plot(study).savefig(out / "summary.png", dpi=110)
    return summary
