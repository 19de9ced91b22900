"""A study's pictures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4rl.diagnostics.report.charts import colour, moving_average, tidy_axes
from fp4rl.experiments.study.running import Result
from fp4rl.experiments.study.scoring import GREEDY
from fp4rl.experiments.study.tables import VARIANTS

_PLOTTED = {
    "reward": "Reward",
    "gap_mean_abs": "Mean |gap|",
    "gate_share": "Share of tokens gated",
    "entropy": "Entropy",
}
ByArm = Mapping[str, Sequence[Result]]


def _draw_curves(axes: Axes, by_arm: ByArm, name: str) -> None:
    for index, (arm, results) in enumerate(by_arm.items()):
        curves = [np.array(result["curves"][name], dtype=float) for result in results]
        if not curves[0].size:
            continue
        smooth = np.stack([moving_average(curve, max(len(curve) // 10, 1)) for curve in curves])
        steps = np.arange(1, smooth.shape[1] + 1)
        axes.plot(steps, smooth.mean(0), color=colour(index), label=f" {arm}" if name == "reward" else None)
        axes.fill_between(steps, smooth.min(0), smooth.max(0), color=colour(index), alpha=0.15, linewidth=0)
    tidy_axes(axes, _PLOTTED[name], "Step")


def curves_figure(by_arm: ByArm) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, name in zip(figure.subplots(2, 2).flat, _PLOTTED, strict=True):
        _draw_curves(axes, by_arm, name)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Trailing means over a tenth of the steps. Bands span the seeds", fontsize=10)
    return figure


def accuracy_figure(by_arm: ByArm, summary: dict[str, Any]) -> Figure | None:
    """Held-out accuracy beside the rewards that led to it. None for a study without held-out problems."""
    prefix = GREEDY * all(GREEDY + "own" in row for row in summary["arms"])
    bars = [
        (row["arm"] + suffix, colour(index), row[prefix + name], 0.45 if suffix else 1.0)
        for index, row in enumerate(summary["arms"])
        for name, suffix in VARIANTS.items()
        if "interval" in row.get(prefix + name, {})
    ]
    if not bars:
        return None
    figure = Figure(figsize=(10, max(3.0, 1 + 0.3 * len(bars))), layout="constrained")
    accuracy, rewards = figure.subplots(1, 2)
    for place, (_, shade, found, alpha) in enumerate(bars):
        mean, low, high = (100 * share for share in (found["mean"], *found["interval"]))
        drawn = accuracy.barh(place, mean, xerr=[[mean - low], [high - mean]], color=shade, alpha=alpha)
        accuracy.bar_label(drawn, fmt="%.1f", padding=3, fontsize=9)
    accuracy.set_yticks(range(len(bars)), [label for label, *_ in bars])
    accuracy.invert_yaxis()
    accuracy.margins(x=0.12)
    title = "Held-out accuracy, greedy" if prefix else "Held-out accuracy"
    tidy_axes(accuracy, title, "Percent, with 95% intervals over problems")
    _draw_curves(rewards, by_arm, "reward")
    rewards.legend(frameon=False, fontsize=9)
    return figure
