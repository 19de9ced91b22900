"""Charts as inline SVG. No text of a user's goes into one."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"),
    *("#882255", "#999933", "#332288", "#44aa99", "#aa4499", "#661100", "#000000"),
)
_STYLES = ("-", "--", ":", "-.")
_MOST_POINTS = 400

Rows = Sequence[dict[str, Any]]


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Trailing, over fewer values at the start, and leaving NaN out."""
    known = np.isfinite(values)
    totals, counts = (
        np.convolve(part, np.ones(window))[: len(values)] for part in (np.where(known, values, 0), known)
    )
    return np.where(counts > 0, totals / counts.clip(1), np.nan)


def tidy_axes(axes: Axes, title: str, x_label: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label, fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.set_axisbelow(True)


def _svg(title: str, x_label: str, draw: Callable[[Axes], None]) -> Markup:
    figure = Figure(figsize=(4.4, 2.8), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    tidy_axes(axes, title, x_label)
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = buffer.getvalue()
    return Markup(text[text.index("<svg") :].replace("<svg", f'<svg role="img" aria-label="{title}"', 1))


def column(rows: Rows, name: str) -> np.ndarray:
    return np.array(
        [value if isinstance(value := row.get(name), int | float) else np.nan for row in rows], dtype=float
    )


def _say_if_empty(axes: Axes, columns: Sequence[np.ndarray]) -> None:
    known = np.concatenate([values[np.isfinite(values)] for values in columns])
    if not known.any():
        note = "exactly 0 at every step" if len(known) else "nothing to show"
        axes.text(0.5, 0.7, note, transform=axes.transAxes, ha="center", color="#555555")


def line_chart(title: str, runs: Sequence[Rows], fields: dict[str, str], by_time: bool = False) -> Markup:
    """A colour for each run, and a dash for each of `fields`, which maps a metric to its label."""

    def draw(axes: Axes) -> None:
        for index, rows in enumerate(runs):
            x = np.nancumsum(column(rows, "time_step")) / 60 if by_time else column(rows, "step")
            window, shown = max(len(rows) // 10, 1), slice(None, None, -max(len(rows) // _MOST_POINTS, 1))
            for style, name in zip(_STYLES, fields, strict=False):
                values = column(rows, name)
                if len(fields) == 1 and window > 1:
                    axes.plot(x[shown], values[shown], color=colour(index), alpha=0.2, linewidth=0.8)
                marker = "o" if len(rows) < 3 else ""
                axes.plot(
                    x[shown], moving_average(values, window)[shown], style + marker, color=colour(index)
                )
        if len(fields) > 1:
            keys = [axes.plot([], [], style, color="#555555")[0] for style in _STYLES[: len(fields)]]
            axes.legend(keys, fields.values(), fontsize=8, ncols=2, framealpha=0.7, edgecolor="none")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not by_time))
        _say_if_empty(axes, [column(rows, name) for rows in runs for name in fields])

    return _svg(title, "Minutes" if by_time else "Step", draw)


def bar_chart(title: str, x_label: str, labels: Sequence[str], series: Sequence[Sequence[float]]) -> Markup:
    def draw(axes: Axes) -> None:
        width = 0.8 / len(series)
        for index, values in enumerate(series):
            axes.bar(np.arange(len(labels)) - 0.4 + (index + 0.5) * width, values, width, color=colour(index))
        axes.set_xticks(range(len(labels)), labels, rotation=40 * (len(labels) > 5))

    return _svg(title, x_label, draw)
