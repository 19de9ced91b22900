"""A study's summary as tables."""

import math
from collections.abc import Iterator
from typing import Any

from fp4rl.experiments.study.scoring import GREEDY

Table = tuple[list[str], list[list[str]]]
_COLUMNS = {
    "final_reward": ("Final reward", ".3f"),
    "peak_reward": ("Peak reward", ".3f"),
    "gap_mean_abs": ("Mean gap", ".3f"),
    "gate_share": ("Gated", ".2%"),
    "final_entropy": ("Final entropy", ".3f"),
    "final_length": ("Final length", ".0f"),
    "minutes": ("Minutes", ".1f"),
    "own": ("{}, own precision", ".3f"),
    "bf16": ("{}, BF16", ".3f"),
    "quantized_after": ("Quantized afterwards", ".3f"),
    "calibrated_after": ("Calibrated afterwards", ".3f"),
    "compensated_after": ("Compensated afterwards", ".3f"),
}

VARIANTS = {
    "own": "",
    "quantized_after": ", quantized afterwards",
    "calibrated_after": ", calibrated afterwards",
    "compensated_after": ", compensated afterwards",
}


def table(summary: dict[str, Any]) -> Table:
    """Each cell is the mean ± the standard deviation over seeds."""

    def cell(value: dict[str, Any] | None, form: str) -> str:
        spread = "" if not value or value["sd"] is None else f" ± {value['sd']:{form}}"
        return f"{value['mean']:{form}}{spread}" if value and not math.isnan(value["mean"]) else ""

    counts = {
        "declined": "Declined",
        "warned_before_decline": "Warned first",
        "warned_while_healthy": "False alarms",
    }
    titles = [title.format(summary["measures"].capitalize()) for title, _ in _COLUMNS.values()]
    # Runs that never had the card to themselves took an unknown share of it.
    rows = [row | {"minutes": None} if row["seconds"] is None else row for row in summary["arms"]]
    lines = [
        [
            *(row["arm"], str(len(row["runs"]))),
            *(cell(row.get(name), form) for name, (_, form) in _COLUMNS.items()),
            *(str(row[name]) for name in counts),
        ]
        for row in rows
    ]
    return ["Arm", "Seeds", *titles, *counts.values()], lines


def _points(figure: dict[str, Any] | None, sign: str = "") -> str:
    if figure is None:
        return ""
    low, high = (f"{100 * bound:{sign}.1f}" for bound in figure["interval"])
    return f"{100 * figure['mean']:{sign}.1f} ({low} to {high})"


def seed_scores(row: dict[str, Any], name: str) -> list[float]:
    """An arm's accuracy on each seed, in points."""
    return [100 * run[name] for run in row["runs"] if name in run]


def _seeds(row: dict[str, Any], name: str) -> str:
    """With their range, which an interval over problems does not show."""
    count = len(row["runs"])
    scores = seed_scores(row, name)
    return f"{count} ({min(scores):.1f} to {max(scores):.1f})" if len(scores) > 1 else str(count)


def _comparison_lines(row: dict[str, Any], prefixes: list[str]) -> Iterator[list[str]]:
    for name, suffix in VARIANTS.items():
        if "interval" not in row.get(name, {}):
            continue
        figures = [row.get(prefix + name, {}) for prefix in prefixes]
        cells = [text for f in figures for text in (_points(f or None), _points(f.get("difference"), "+"))]
        costs = [
            "" if suffix or row[key] is None else f"{row[key]:.0f}"
            for key in ("seconds", "preparation_seconds")
        ]
        yield [row["arm"] + suffix, _seeds(row, prefixes[0] + name), *cells, *costs]


def comparison(rows: list[dict[str, Any]], baseline: str) -> Table:
    """Held-out accuracy in points, and its paired difference from the baseline's."""
    has_both = any(GREEDY + "own" in row for row in rows)
    kinds = {GREEDY: "Greedy", "": "Sampled"} if has_both else {"": "Accuracy"}
    titles = [title for kind in kinds.values() for title in (kind, f"Against {baseline}")]
    lines = [line for row in rows for line in _comparison_lines(row, list(kinds))]
    seeds = "Seeds (their greedy range)" if has_both else "Seeds (their range)"
    return ["Arm", seeds, *titles, "Seconds of RL", "Seconds of preparation"], lines


def by_set(rows: list[dict[str, Any]], baseline: str, names: list[str]) -> Table:
    """A line for each set of each arm. A single set's figures are in the comparison already."""
    # Old results have no scores by set.
    rows = [row for row in rows if len(names) > 1 and "by_set" in row["own"]]
    lines = []
    for row in rows:
        for name, figure in zip(names, row["own"]["by_set"], strict=True):
            tokens = f"{figure['tokens']:.0f}" if "tokens" in figure else ""
            lines.append([row["arm"], name, _points(figure), _points(figure.get("difference"), "+"), tokens])
    return ["Arm", "Set", "Accuracy", f"Against {baseline}", "Tokens"], lines


def by_baseline(summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """The arms' rows, under the arm that each is compared with."""
    baselines = dict.fromkeys(row["baseline"] for row in summary["arms"])
    return {name: [row for row in summary["arms"] if row["baseline"] == name] for name in baselines}


def tables(summary: dict[str, Any]) -> dict[str, Table]:
    """By title."""
    every = {"Means ± standard deviations over seeds": table(summary)}
    for baseline, rows in by_baseline(summary).items():
        title = f"Held-out accuracy in points, with 95% intervals over problems, against {baseline}"
        every[title] = comparison(rows, baseline)
        title = f"The same for each set, in each arm's own precision, against {baseline}"
        every[title] = by_set(rows, baseline, summary["sets"])
    return {title: found for title, found in every.items() if found[1]}
