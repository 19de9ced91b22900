"""Printing. Whatever a model, a file or a user wrote stays text: no markup and no control codes."""

import errno
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Table
from rich.text import Text

from fp4rl.plain_text import plain as plain

console = Console(highlight=False, markup=False, emoji=False)


def say(*lines: str) -> None:
    for line in lines:
        try:
            console.print(Text(plain(line)), soft_wrap=True)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            # The terminal has hung up, and a run must still save.
            os.dup2(os.open(os.devnull, os.O_WRONLY), console.file.fileno())


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(Text(plain(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    if title:
        say("", title)
    # A pipe has no width, and folding its cells would only break searches.
    (console if console.is_terminal else Console(width=400, highlight=False)).print(table)


def with_interval(value: float, interval: Sequence[float] | None, form: str) -> str:
    bounds = f" ({interval[0]:{form}}–{interval[1]:{form}})" if interval and any(interval) else ""
    return f"{value:{form}}{bounds}"


class _TimeLeft(ProgressColumn):
    def render(self, task: Task) -> Text:
        # rich measures from the end of the first step, which is right: that one also compiles.
        seconds = task.time_remaining
        if seconds is None:
            seconds = task.fields.get("estimate_from_first_step")
        if seconds is None:
            return Text("-:--:--", style="progress.remaining")
        minutes, seconds = divmod(round(seconds), 60)
        hours, minutes = divmod(minutes, 60)
        return Text(f"{hours}:{minutes:02}:{seconds:02}", style="progress.remaining")


def progress_bar() -> Progress:
    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), MofNCompleteColumn(), _TimeLeft())
    return Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        # By default rich forgets what is over 30 s old, and so never sees two long steps together.
        speed_estimate_period=math.inf,
    )


def follow(
    title: str,
    rows: Iterable[dict[str, Any]],
    done: int,
    total: int,
    line: Callable[[dict[str, Any]], str | None] = lambda _: None,
) -> list[dict[str, Any]]:
    """Shows a bar while steps run, and each step's line if it has one. Returns the rows."""
    seen = []
    with progress_bar() as bar:
        task = bar.add_task(title, total=total, completed=done)
        start = bar.get_time()
        for row in rows:
            seen.append(row)
            if text := line(row):
                say(text)
            if len(seen) == 1:
                bar.update(task, estimate_from_first_step=(bar.get_time() - start) * (total - done - 1))
            bar.advance(task)
    return seen
