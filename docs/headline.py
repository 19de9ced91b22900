"""Draws the README's picture from the results in `studies/`. Run it in the repository's root."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fp4rl.diagnostics.report.charts import moving_average, tidy_axes
from fp4rl.experiments.study import Study, read_plan
from fp4rl.experiments.study.summary import results_by_arm, summarize

LIGHT, DARK, RED, PINK, BLUE, GREEN = "#888888", "#555555", "#d55e00", "#cc79a7", "#0072b2", "#009e73"
SMOOTHED_STEPS = 20

# The arms that are drawn, each with its label and colour.
COLLAPSE = {
    "bf16-long": ("All in BF16", DARK),
    "w4a4-long": ("Exact W4A4, no gap", BLUE),
    "bf16-learner-triage": ("BF16 learner, TRIAGE", PINK),
    "bf16-learner-none": ("BF16 learner", RED),
}
FIVE_TASKS = {
    "published": ("Before RL", LIGHT),
    "bf16": ("BF16", DARK),
    "w4a8": ("W4A8,\nthe default", GREEN),
    "mixed": ("W4A4\non MLPs", BLUE),
}


def draw_collapse(axes: Axes) -> None:
    by_arm = results_by_arm(Study(read_plan("configs/study-gsm8k.yaml")))
    for arm, (label, colour) in COLLAPSE.items():
        for index, run in enumerate(by_arm[arm]):
            rewards = moving_average(np.array(run["curves"]["reward"]), SMOOTHED_STEPS)
            axes.plot(range(1, len(rewards) + 1), rewards, color=colour, label=None if index else label)
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=9, frameon=False, loc="lower right", ncols=2)
    title = (
        "With a W4A4 sampler, an uncorrected gap collapses RL\n"
        "SmolLM2-1.7B's reward on GSM8K, a line for each seed"
    )
    tidy_axes(axes, title, f"Step, smoothed over {SMOOTHED_STEPS}")


def draw_five_tasks(axes: Axes) -> None:
    summary = summarize(Study(read_plan("configs/study-dapo.yaml")))
    rows = {row["arm"]: row for row in summary["arms"]}
    for arm, (label, colour) in FIVE_TASKS.items():
        accuracy = 100 * rows[arm]["own"]["mean"]
        low, high = (100 * bound for bound in rows[arm]["own"]["interval"])
        axes.barh(label, accuracy, xerr=[[accuracy - low], [high - accuracy]], color=colour, capsize=4)
        text = f"{accuracy:.1f}"
        if seconds := rows[arm]["seconds"]:
            text += f", in {seconds + (rows[arm]['preparation_seconds'] or 0):,.0f} s of an H200"
        axes.text(1, label, text, color="white", weight="bold", va="center", fontsize=10)
    axes.invert_yaxis()
    title = "W4A8 matches BF16\nSmolLM3-3B on five math sets, after RL on DAPO"
    tidy_axes(axes, title, "Mean accuracy in percent, one seed. Lines: 95% over problems")


if __name__ == "__main__":
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_five_tasks(left)
    draw_collapse(right)
    figure.savefig("docs/headline.png", dpi=110)
