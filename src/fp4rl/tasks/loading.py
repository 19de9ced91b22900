"""Loading a set of problems."""

from dataclasses import dataclass
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.tasks.arithmetic import arithmetic_problems, is_arithmetic
from fp4rl.tasks.columns import to_problem
from fp4rl.tasks.files import read_rows
from fp4rl.tasks.problem import Problem


@dataclass(frozen=True)
class DataSet:
    problems: list[Problem]
    """One for each distinct prompt, with the first label it came with."""
    rows: int


def load_data(source: str | Path, *, needs_labels: bool = True) -> DataSet:
    if isinstance(source, str) and is_arithmetic(source):
        problems = arithmetic_problems(source)
        data = DataSet(problems, len(problems))
    else:
        distinct: dict[object, Problem] = {}
        rows = 0
        for number, row in read_rows(Path(source).expanduser()):
            try:
                problem = to_problem(row, needs_labels)
            except UsageError as error:
                raise UsageError(f"{source}, row {number}: {error}.") from None
            distinct.setdefault(problem.key, problem)
            rows += 1
        data = DataSet(list(distinct.values()), rows)
    if not data.problems:
        raise UsageError(f"data is {str(source)!r}, but it is empty. Give a file with at least one problem.")
    return data


def load_problems(path: str | Path) -> list[Problem]:
    """The problems of a file, or built-in ones by name. Duplicates are dropped."""
    return load_data(path).problems
