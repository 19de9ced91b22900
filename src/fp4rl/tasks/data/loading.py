"""Loading a set of problems: which rows are kept, and what the user is told of the others."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fp4rl.arguments import Given, require_present
from fp4rl.errors import UsageError
from fp4rl.tasks.data.arithmetic import arithmetic_problems, is_arithmetic
from fp4rl.tasks.data.cells import present
from fp4rl.tasks.data.class_labels import dataset_rows
from fp4rl.tasks.data.columns import Columns, LabelError, ParsedRow
from fp4rl.tasks.data.files import TABLE_SUFFIXES, Row, file_rows, hub_rows, is_hub_name
from fp4rl.tasks.data.gym import gym_problems, is_gym
from fp4rl.tasks.data.shards import RowNumber, SourceRow, is_sharded, missing_shards, shard_rows
from fp4rl.tasks.data.sources import DataSources, files_of, require_distinct_sources
from fp4rl.tasks.grading.grader import same_label
from fp4rl.tasks.problem import Problem

# What data sets and spreadsheets hold where there is no answer.
_PLACEHOLDER = re.compile(
    r"NA|<NA>|[-–—?]+|(?i:proof|not[ _]?found|n/a|nan|null|tbd|todo|err:\d+"
    r"|#(?:div/0!|n/a|name\?|null!|num!|ref!|value!|spill!|calc!|error!))"
)
_BRACKETED_NUMBER = re.compile(r"\(\$?[\d.]+\)")
_TOTAL = re.compile(r"(?i)\W*(?:(?:grand |sub[ -]?)?totals?|sum|average|summe|gesamt|合计|总计|合計)\W*")
_MOST_BLANK_SHARE = 0.1
_NOTICES = {
    "blank": "Skipped {count} with a blank label, the first being row {row}.",
    "placeholder": "Skipped {count} whose label is no answer, the first being {label!r} in row {row}.",
    "total": "Skipped {count} of totals, the first being row {row}.",
    "solved": "Removed the assistant's last turn from {count}, the first being row {row}: it is the solution.",
    "prefill": "The model continues the assistant's last turn in {count}, the first being row {row}.",
    "bracketed": "A number in brackets is read as positive in {count}, the first being {label!r} in row {row}. "
    "If a spreadsheet meant a negative one, write it with a minus sign.",
}


@dataclass(frozen=True)
class DataSet:
    problems: list[Problem]
    """One for each distinct prompt, with the first label it came with."""
    rows: int
    first_rows: list[RowNumber] = field(default_factory=list)
    """The row, counted from 1, where each problem first comes."""
    conflicts: list[dict[str, RowNumber]] = field(default_factory=list)
    """For each prompt that comes with different labels, each label's first row."""
    skipped: int = 0
    """Rows without a usable label."""
    notices: list[str] = field(default_factory=list)
    source_sizes: tuple[int, ...] = ()
    """If it has several sources, how many of the problems each gave, in turn."""

    @property
    def duplicates(self) -> int:
        return self.rows - self.skipped - len(self.problems)


class _RowFilter:
    """Skips rows without a usable label, and counts the skipped and changed ones for one notice of each kind."""

    def __init__(self, source: str, columns: Columns, is_graded: bool) -> None:
        self.source = source
        self.columns = columns
        self.is_graded = is_graded
        self.rows = 0
        self._is_table = any(path.suffix.lower() in TABLE_SUFFIXES for path in files_of(source))
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, dict[str, Any]] = {}
        self._unseen: dict[tuple[str, ...], None] = {}
        self._blank_fault = "it has no label. Fill those in, remove their rows, or give your own --reward"

    @property
    def skipped(self) -> int:
        return self._counts["blank"] + self._counts["placeholder"]

    def skips_total(self, number: RowNumber, row: dict[str, Any]) -> bool:
        """A table's row of totals has one word that says so, and no other letters."""
        if not self._is_table:
            return False
        texts = [cell for cell in map(str, row.values()) if any(map(str.isalpha, cell))]
        is_total = len(texts) == 1 and bool(_TOTAL.fullmatch(texts[0]))
        if is_total:
            self._count("total", number, "")
        return is_total

    def keeps(self, number: RowNumber, row: dict[str, Any], parsed: ParsedRow) -> bool:
        self.rows += 1
        self._unseen[parsed.unseen] = None
        label = parsed.problem.label
        if self.is_graded and not label:
            if not self._counts["blank"] and not present(row, self.columns.label_names):
                self._blank_fault = self.columns.no_label(row)
            self._count("blank", number, label)
            return False
        if self.is_graded and _PLACEHOLDER.fullmatch(label):
            self._count("placeholder", number, label)
            return False
        if parsed.had_solution_turn:
            self._count("solved", number, label)
        if parsed.problem.prefill:
            self._count("prefill", number, label)
        if self.is_graded and _BRACKETED_NUMBER.fullmatch(label):
            self._count("bracketed", number, label)
        return True

    def _count(self, kind: str, number: RowNumber, label: str) -> None:
        self._counts[kind] += 1
        self._firsts.setdefault(kind, {"row": number, "label": label})

    def notices(self) -> list[str]:
        """Refuses a file with too many unusable labels."""
        blank = self._counts["blank"]
        if blank > _MOST_BLANK_SHARE * self.rows:
            raise LabelError(
                f"{self.source}, row {self._firsts['blank']['row']}: {self._blank_fault}. The label is blank in "
                f"{blank:,} of {self.rows:,} rows, and at most a tenth are skipped."
            )
        lines = []
        for kind, count in self._counts.items():
            rows = "1 row" if count == 1 else f"{count:,} rows"
            notice = _NOTICES[kind].format(count=rows, **self._firsts[kind])
            lines.append(f"{self.source}: {notice}")
        if self.rows and self.skipped == self.rows:
            raise LabelError(f"{' '.join(lines)} That leaves no problem to grade.")
        unseen = ", ".join(dict.fromkeys(name for names in self._unseen for name in names))
        if unseen:
            lines.append(f"{self.source}: The model never sees these columns: {unseen:.400}.")
        return lines


def _given_rows(source: Given) -> Iterator[Row]:
    for number, row in dataset_rows(source.value, source):
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            raise UsageError(
                f"{source}, row {number}: it is {row!r:.60}, but must map the names of columns to values."
            )
        yield number, dict(row)


def read_rows(source: str | Path, columns: Columns) -> Iterator[SourceRow]:
    if isinstance(source, Given):
        yield from _given_rows(source)
        return
    require_present("data", str(source))
    if isinstance(source, str) and is_hub_name(source):
        yield from hub_rows(source)
    elif is_sharded(str(source)):
        yield from shard_rows(str(source), columns)
    else:
        yield from file_rows(Path(source).expanduser(), columns)


class _FirstRows:
    """Keeps the first row of each prompt, and notes the later ones that have another label."""

    def __init__(self, compares_columns: bool) -> None:
        self.compares_columns = compares_columns
        self._first: dict[object, tuple[RowNumber, Problem]] = {}
        self._conflicts: dict[object, dict[str, RowNumber]] = {}

    def __len__(self) -> int:
        return len(self._first)

    def add(self, number: RowNumber, problem: Problem) -> None:
        rest = json.dumps(problem.columns, sort_keys=True, default=repr) if self.compares_columns else ""
        key = (problem.key, rest)
        first_row, kept = self._first.setdefault(key, (number, problem))
        if kept is not problem and not same_label(kept.label, problem.label):
            rows_by_label = self._conflicts.setdefault(key, {kept.label: first_row})
            rows_by_label.setdefault(problem.label, number)

    def data_set(self, rows: int, skipped: int, notices: list[str]) -> DataSet:
        return DataSet(
            problems=[problem for _, problem in self._first.values()],
            rows=rows,
            first_rows=[number for number, _ in self._first.values()],
            conflicts=list(self._conflicts.values()),
            skipped=skipped,
            notices=notices,
        )


def _distinct(source: str | Path, columns: Columns, needs_labels: bool, compares_columns: bool) -> DataSet:
    first = _FirstRows(compares_columns)
    row_filter = _RowFilter(str(source), columns, needs_labels)
    for number, row in read_rows(source, columns):
        if row_filter.skips_total(number, row):
            continue
        try:
            parsed = columns.read(row, needs_labels)
        except UsageError as error:
            raise type(error)(f"{source}, row {number}: {error}.") from None
        if row_filter.keeps(number, row, parsed):
            first.add(number, parsed.problem)
    notices = row_filter.notices()
    if is_sharded(str(source)) and (some := missing_shards(files_of(str(source)))):
        notices.append(f"{source}: It matches only {some}.")
    return first.data_set(row_filter.rows, row_filter.skipped, notices)


def _one_source(source: str | Path, columns: Columns, needs_labels: bool, compares_columns: bool) -> DataSet:
    if isinstance(source, str) and (is_arithmetic(source) or is_gym(source)):
        problems = gym_problems(source) if is_gym(source) else arithmetic_problems(source)
        data = DataSet(problems, len(problems), list(range(1, len(problems) + 1)))
    else:
        data = _distinct(source, columns, needs_labels, compares_columns)
    if not data.problems:
        raise UsageError(f"data is {str(source)!r}, but it is empty. Give a file with at least one problem.")
    return data


def pooled(sets: Mapping[str, DataSet], compares_columns: bool = False) -> DataSet:
    """Of several sources, by their names. A prompt that two of them have belongs to the first."""
    first = _FirstRows(compares_columns)
    sizes: list[int] = []
    notices = []
    conflicts: list[dict[str, RowNumber]] = []
    for source, data in sets.items():
        before = len(first)
        for number, problem in zip(data.first_rows, data.problems, strict=True):
            first.add(f"{number} in {source}", problem)
        sizes.append(len(first) - before)
        notices += data.notices
        if repeated := len(data.problems) - sizes[-1]:
            notices.append(f"{source}: Skipped {repeated:,} of its prompts, which came before.")
        conflicts += [{label: f"{row} in {source}" for label, row in rows.items()} for rows in data.conflicts]
    whole = first.data_set(
        sum(data.rows for data in sets.values()), sum(data.skipped for data in sets.values()), notices
    )
    return replace(whole, conflicts=conflicts + whole.conflicts, source_sizes=tuple(sizes))


def load_data(
    source: DataSources | Path,
    *,
    needs_labels: bool = True,
    columns: Columns | None = None,
    has_own_reward: bool = False,
) -> DataSet:
    columns = columns or Columns()
    # Any column may set the task that a reward function judges.
    compares_columns = has_own_reward and (columns.others or columns.has_environment)
    if not isinstance(source, str | Path) and len(source) == 1:
        source = source[0]
    if isinstance(source, str | Path):
        return _one_source(source, columns, needs_labels, compares_columns)
    require_distinct_sources(source)
    sets = {name: _one_source(name, columns, needs_labels, compares_columns) for name in source}
    return pooled(sets, compares_columns)


def load_problems(
    path: str | Path, *, prompt_column: str | None = None, label_column: str | None = None
) -> list[Problem]:
    """The problems of a file, of a hub data set, or built-in ones by name. Duplicates are dropped."""
    return load_data(path, columns=Columns(prompt_column, label_column)).problems
