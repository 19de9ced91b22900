"""A study's pictures."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4rl.diagnostics.report.charts import colour, moving_average, tidy_axes
from fp4rl.experiments.study.running import Result
from fp4rl.experiments.study.scoring import GREEDY
from fp4rl.experiments.study.tables import VARIANTS, by_baseline, seed_scores

_PLOTTED = {
    "reward": "Reward",
    "gap_mean_abs": "Mean |gap|",
    "gate_share": "Share of tokens gated",
    "entropy": "Entropy",
}
ByArm = Mapping[str, Sequence[Result]]


class _Bar(NamedTuple):
    """In points."""

    label: str
    colour: str
    opacity: float
    mean: float
    interval: list[float]
    seeds: list[float]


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
    # Arms without steps have no curves to name.
    if figure.axes[0].lines:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Trailing means over a tenth of the steps. Bands span the seeds", fontsize=10)
    return figure


def _bars(rows: Sequence[dict[str, Any]], prefix: str) -> list[_Bar]:
    return [
        _Bar(
            label=row["arm"] + suffix,
            colour=colour(index),
            opacity=0.45 if suffix else 1.0,
            mean=100 * found["mean"],
            interval=[100 * bound for bound in found["interval"]],
            seeds=seed_scores(row, prefix + name),
        )
        for index, row in enumerate(rows)
        for name, suffix in VARIANTS.items()
        if "interval" in (found := row.get(prefix + name, {}))
    ]


def _draw_bars(axes: Axes, bars: Sequence[_Bar], title: str) -> None:
    for place, bar in enumerate(bars):
        low, high = bar.interval
        reach = [[bar.mean - low], [high - bar.mean]]
        axes.barh(place, bar.mean, xerr=reach, color=bar.colour, alpha=bar.opacity)
        if len(bar.seeds) > 1:
            axes.plot(bar.seeds, [place] * len(bar.seeds), "ko", markersize=4, markerfacecolor="white")
        # In a column of their own, where none can be taken for a dot's.
        axes.text(1, place, f"{bar.mean:.1f}", transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.invert_yaxis()
    tidy_axes(axes, title, "Percent. Lines: 95% over problems. Dots: seeds")


def accuracy_figure(by_arm: ByArm, summary: dict[str, Any]) -> Figure | None:
    """Held-out accuracy beside the rewards that led to it, with a row for each baseline.

    None for a study without held-out problems.
    """
    prefix = GREEDY * all(GREEDY + "own" in row for row in summary["arms"])
    groups = [(rows, bars) for rows in by_baseline(summary).values() if (bars := _bars(rows, prefix))]
    if not groups:
        return None
    heights = [max(3.0, 1 + 0.26 * len(bars)) for _, bars in groups]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(groups), 2, squeeze=False, height_ratios=heights)
    for (rows, bars), (accuracy, rewards) in zip(groups, panels, strict=True):
        _draw_bars(accuracy, bars, "Held-out accuracy, greedy" if prefix else "Held-out accuracy")
        _draw_curves(rewards, {row["arm"]: by_arm[row["arm"]] for row in rows}, "reward")
        rewards.set_title("Reward, in the bars' colours", loc="left", fontsize=11)
    return figure
