"""Charts as inline SVG. A title stays outside, as escaped text, so it may hold a user's names."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"),
    *("#882255", "#999933", "#332288", "#44aa99", "#aa4499", "#661100", "#000000"),
)
_STYLES: tuple[Any, ...] = ("-", "--", ":", "-.")
_MOST_POINTS = 400
_MOST_MARKS = 15

Rows = Sequence[dict[str, Any]]


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Trailing, over fewer values at the start, and leaving NaN out."""
    known = np.isfinite(values)
    totals = np.convolve(np.where(known, values, 0), np.ones(window))[: len(values)]
    counts = np.convolve(known, np.ones(window))[: len(values)]
    return np.where(counts > 0, totals / counts.clip(1), np.nan)


def tidy_axes(axes: Axes, title: str, x_label: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(x_label, fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.set_axisbelow(True)


def _svg(title: str, x_label: str, draw: Callable[[Axes], None]) -> Markup:
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    tidy_axes(axes, "", x_label)
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ascii(title)}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = buffer.getvalue()
    opening = Markup('<figure><figcaption>{0}</figcaption><svg role="img" aria-label="{0}"').format(title)
    return opening + Markup(text.partition("<svg")[2] + "</figure>")


def column(rows: Rows, name: str) -> np.ndarray:
    return np.array(
        [value if isinstance(value := row.get(name), int | float) else np.nan for row in rows], dtype=float
    )


def known_values(rows: Rows, name: str) -> np.ndarray:
    values = column(rows, name)
    return values[np.isfinite(values)]


def _plot(axes: Axes, x: np.ndarray, values: np.ndarray, window: int, **look: Any) -> None:
    is_known = np.isfinite(values)
    shown = slice(None, None, -max(int(is_known.sum()) // _MOST_POINTS, 1))
    x = x[is_known][shown]
    values = moving_average(values, window)[is_known][shown]
    axes.plot(x, values, marker="o" if len(x) <= _MOST_MARKS else "", markersize=3.5, **look)


def line_chart(
    title: str, runs: Sequence[Rows], fields: dict[str, str], by_time: bool = False, smooth: bool = True
) -> Markup:
    """A colour for each run, and a dash for each of `fields`, which maps a metric to its label.

    A single run's fields differ in colour too.
    """

    def draw(axes: Axes) -> None:
        keys = []
        for place, (style, name) in enumerate(zip(_STYLES, fields, strict=False)):
            for index, rows in enumerate(runs):
                if not len(known_values(rows, name)):
                    continue
                x = np.nancumsum(column(rows, "time_step")) / 60 if by_time else column(rows, "step")
                values = column(rows, name)
                window = max(len(rows) // 10, 1) if smooth else 1
                shade = colour(index if len(runs) > 1 else place)
                if len(fields) == 1 and window > 1:
                    _plot(axes, x, values, 1, color=shade, alpha=0.2, linewidth=0.8, zorder=1)
                _plot(axes, x, values, window, color=shade, linestyle=style)
            keys.append(Line2D([], [], linestyle=style, color="#555555" if len(runs) > 1 else colour(place)))
        if any(fields.values()):
            look: dict[str, Any] = {"fontsize": 8, "columnspacing": 0.8, "borderaxespad": 0, "frameon": False}
            axes.legend(
                keys, fields.values(), loc="lower left", bbox_to_anchor=(0, 1), ncols=len(keys), **look
            )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not by_time, steps=[1, 2, 5, 10]))

    return _svg(title, "Minutes" if by_time else "Step", draw)


def bar_chart(title: str, x_label: str, labels: Sequence[str], series: Sequence[Sequence[float]]) -> Markup:
    def draw(axes: Axes) -> None:
        width = 0.8 / len(series)
        for index, values in enumerate(series):
            axes.bar(np.arange(len(labels)) - 0.4 + (index + 0.5) * width, values, width, color=colour(index))
        axes.set_xticks(range(len(labels)), labels, rotation=40 if len(labels) > 5 else 0)

    return _svg(title, x_label, draw)
