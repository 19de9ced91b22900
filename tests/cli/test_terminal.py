"""The time left, on a clock that the tests move."""

import io

import pytest
from rich.console import Console

from fp4rl.cli import terminal


class Watched:
    def __init__(self):
        self.now = 0.0
        self.bar = None

    def time_left(self):
        return self.bar.columns[-1].render(self.bar.tasks[0]).plain

    def follow(self, durations, done, total):
        """The time left after each step."""
        shown = []

        def steps():
            for seconds in durations:
                self.now += seconds
                yield {}
                shown.append(self.time_left())

        terminal.follow("Training", steps(), done, total)
        return shown


@pytest.fixture
def watched(monkeypatch):
    watched = Watched()
    make_bar = terminal.progress_bar

    def keep_bar():
        watched.bar = make_bar()
        return watched.bar

    monkeypatch.setattr(terminal, "console", Console(file=io.StringIO(), get_time=lambda: watched.now))
    monkeypatch.setattr(terminal, "progress_bar", keep_bar)
    return watched


@pytest.mark.parametrize("done", [0, 500])
@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (2, ["0:00:06", "0:00:04", "0:00:02", "0:00:00"]),
        (64, ["0:03:12", "0:02:08", "0:01:04", "0:00:00"]),
        (2**15, ["27:18:24", "18:12:16", "9:06:08", "0:00:00"]),
    ],
)
def test_the_time_left_is_known_after_every_step_of_any_length(watched, done, seconds, expected):
    assert watched.follow([seconds] * 4, done, done + 4) == expected


def test_a_slow_first_step_is_soon_forgotten(watched):
    assert watched.follow([600, 64], 0, 4) == ["0:30:00", "0:02:08"]


def test_a_bar_that_jumps_to_where_it_resumes_counts_only_new_steps(watched):
    with terminal.progress_bar() as bar:
        task = bar.add_task("Distilling", total=104)
        for done in (101, 102):
            watched.now += 64
            bar.update(task, completed=done)
        assert watched.time_left() == "0:02:08"
