"""Loading a set of problems."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fp4rl.arguments import Given, require_present
from fp4rl.errors import UsageError
from fp4rl.tasks.data.arithmetic import arithmetic_problems, is_arithmetic
from fp4rl.tasks.data.columns import Columns
from fp4rl.tasks.data.files import Row, explained_read_errors, json_rows, jsonl_rows, parquet_rows
from fp4rl.tasks.data.gym import gym_problems, is_gym
from fp4rl.tasks.data.hub import hub_rows, is_hub_name
from fp4rl.tasks.data.tables import table_rows
from fp4rl.tasks.data.tally import Tally
from fp4rl.tasks.grading.grader import same_label
from fp4rl.tasks.problem import Problem


@dataclass(frozen=True)
class DataSet:
    problems: list[Problem]
    """One for each distinct prompt, with the first label it came with."""
    rows: int
    first_rows: list[int] = field(default_factory=list)
    """The row, counted from 1, where each problem first comes."""
    conflicts: list[dict[str, int]] = field(default_factory=list)
    """For each prompt that comes with different labels, each label's first row."""
    skipped: int = 0
    """Rows without a usable label."""
    notices: list[str] = field(default_factory=list)

    @property
    def duplicates(self) -> int:
        return self.rows - self.skipped - len(self.problems)


def _given_rows(source: Given) -> Iterator[Row]:
    for number, row in enumerate(source.value, 1):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UsageError(
                f"{source}, row {number}: it is {row!r:.60}, but must map the names of columns to values."
            )
        yield number, dict(row)


def read_rows(source: str | Path, columns: Columns) -> Iterator[Row]:
    if isinstance(source, Given):
        yield from _given_rows(source)
        return
    require_present("data", str(source))
    if isinstance(source, str) and is_hub_name(source):
        yield from hub_rows(source)
        return
    path = Path(source).expanduser()
    readers: dict[str, Callable[[Path], Iterator[Row]]] = {
        ".jsonl": jsonl_rows,
        ".ndjson": jsonl_rows,
        ".json": json_rows,
        ".parquet": parquet_rows,
    } | dict.fromkeys((".csv", ".tsv"), lambda table: table_rows(table, columns))
    with explained_read_errors(path):
        if not path.is_file():
            raise UsageError(
                f"data is {str(path)!r}, but there is no such file. "
                "Give a data file, 'arithmetic', gym:NAME or hub:OWNER/NAME."
            )
        if path.suffix.lower() not in readers:
            raise UsageError(f"data is {str(path)!r}, but its name must end in one of: {', '.join(readers)}.")
        yield from readers[path.suffix.lower()](path)


def _distinct(source: str | Path, columns: Columns, needs_labels: bool, has_own_reward: bool) -> DataSet:
    first: dict[object, tuple[int, Problem]] = {}
    conflicts: dict[object, dict[str, int]] = {}
    tally = Tally(str(source), columns, needs_labels)
    for number, row in read_rows(source, columns):
        try:
            reading = columns.read(row, needs_labels)
        except UsageError as error:
            raise type(error)(f"{source}, row {number}: {error}.") from None
        if not tally.keeps(number, row, reading):
            continue
        problem = reading.problem
        # Any column may set the task that a reward function judges.
        rest = (
            json.dumps(problem.columns, sort_keys=True, default=repr)
            if has_own_reward and (columns.others or columns.has_environment)
            else ""
        )
        first_row, kept = first.setdefault(key := (problem.key, rest), (number, problem))
        if not same_label(kept.label, problem.label):
            conflicts.setdefault(key, {kept.label: first_row}).setdefault(problem.label, number)
    problems, first_rows = [problem for _, problem in first.values()], [row for row, _ in first.values()]
    return DataSet(problems, tally.rows, first_rows, list(conflicts.values()), tally.skipped, tally.notices())


def load_data(
    source: str | Path,
    *,
    needs_labels: bool = True,
    columns: Columns | None = None,
    has_own_reward: bool = False,
) -> DataSet:
    if isinstance(source, str) and (is_arithmetic(source) or is_gym(source)):
        problems = gym_problems(source) if is_gym(source) else arithmetic_problems(source)
        data = DataSet(problems, len(problems), list(range(1, len(problems) + 1)))
    else:
        data = _distinct(source, columns or Columns(), needs_labels, has_own_reward)
    if not data.problems:
        raise UsageError(f"data is {str(source)!r}, but it is empty. Give a file with at least one problem.")
    return data


def load_problems(
    path: str | Path, *, prompt_column: str | None = None, label_column: str | None = None
) -> list[Problem]:
    """The problems of a file, of a hub data set, or built-in ones by name. Duplicates are dropped."""
    return load_data(path, columns=Columns(prompt_column, label_column)).problems
