"""The weighted sum of all rewards that a run names: built-in ones, users' functions and an environment's."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from fp4rl.errors import UsageError, require, suggestion
from fp4rl.tasks.data.loading import DataSet
from fp4rl.tasks.data.sources import DataSources, listed
from fp4rl.tasks.prompts import PromptSettings
from fp4rl.tasks.rewards.attempts import Attempt, Reward, Rewards
from fp4rl.tasks.rewards.built_in import BUILT_IN, GRADERS, NO_REWARD
from fp4rl.tasks.rewards.functions import ENVIRONMENTS, SHIPPED, RewardProcess, load_functions
from fp4rl.tasks.user_code import Importer, can_run_in_worker


def reward_names(reward: str | Sequence[str]) -> tuple[str, ...]:
    return (reward,) if isinstance(reward, str) else tuple(reward)


def _functions_among(names: Sequence[str]) -> list[str]:
    is_valid = bool(names) and (NO_REWARD not in names or len(names) == 1)
    require(is_valid, "reward", names, "be rewards, or none alone")
    functions = [name for name in names if name not in BUILT_IN]
    rule = "be math, dapo, gym, none, package.module:function or file.py:function"
    for name in functions:
        require(name in SHIPPED or all(name.rpartition(":")), "reward", name, rule)
    return functions


def mean_of_known(values: Sequence[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def _precomputed(index: int, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
    """A reward that was computed beside each environment. One whose process was lost gives None."""
    lost = Rewards([math.nan], {}, {})
    return Rewards.joined([attempt.scores[index] if attempt.scores else lost for attempt in attempts])


def _weighted_sum(values: Sequence[float], weights: Sequence[float]) -> float:
    terms = [weight * value for weight, value in zip(weights, values, strict=False) if not math.isnan(value)]
    return sum(terms) if terms else math.nan


def _titles(names: Sequence[str]) -> list[str]:
    """The names in the logs: without their files, and numbered where they repeat."""
    titles = []
    seen = Counter[str]()
    for name in names:
        short = name.rpartition(":")[2]
        seen[short] += 1
        titles.append(short if seen[short] == 1 else f"{short}_{seen[short]}")
    return titles


class RewardSum:
    """As in TRL, a reward that gives None adds nothing, and a response for which all do has no reward."""

    def __init__(
        self,
        reward: str | Sequence[str],
        in_own_process: bool = True,
        seconds: float = 600.0,
        notify: Callable[[str], None] = print,
        importer: Importer | None = None,
    ) -> None:
        self.names = reward_names(reward)
        self.functions = _functions_among(self.names)
        self.weights: Sequence[float] = ()
        """One for each of `names`. Those at the end that have none count once."""
        self._process: RewardProcess | None = None
        calls: list[Reward]
        if self.functions and in_own_process and can_run_in_worker(self.functions, notify):
            self._process = RewardProcess(self.functions, seconds)
            calls = [functools.partial(self._process.call, index) for index in range(len(self.functions))]
            self._columns = self._process.columns
            self._read_environments = self._process.read_environments
        else:
            functions = load_functions(self.functions, importer=importer)
            calls = list(functions)
            self._columns = [function.columns for function in functions]
            self._read_environments = [function.reads_environments for function in functions]
        self._parts = [BUILT_IN[name] if name in BUILT_IN else calls.pop(0) for name in self.names]
        self._has_environment = False

    @property
    def is_graded(self) -> bool:
        return any(name in GRADERS for name in self.names)

    @property
    def replaces_grader(self) -> bool:
        return len(self.names) > 1 or self.names[0] not in BUILT_IN

    @property
    def environment_readers(self) -> tuple[str, ...]:
        return tuple(itertools.compress(self.functions, self._read_environments))

    def use_environment(self, name: str | None, replaces_others: bool) -> None:
        """Its readers' rewards then come with the attempts, and so does its own if that has a `name`."""
        function_places = [place for place, reward in enumerate(self.names) if reward not in BUILT_IN]
        reader_places = list(itertools.compress(function_places, self._read_environments))
        for index, place in enumerate(reader_places):
            self._parts[place] = functools.partial(_precomputed, index)
        if name:
            if replaces_others:
                self.names = ()
                self._parts = []
            self.names += (f"environment:{name}",)
            self._parts.append(functools.partial(_precomputed, len(reader_places)))
        self._has_environment = True

    def load(self, settings: PromptSettings, source: DataSources, notify: Callable[[str], None]) -> DataSet:
        """Problems that these rewards can judge."""
        is_own = bool(self.functions) or self._has_environment
        data = settings.load(source, self.is_graded, notify, is_own, self._has_environment)
        if is_own:
            self._require_columns(data, listed(source))
        return data

    def _require_columns(self, data: DataSet, source: str) -> None:
        present = dict.fromkeys(name for problem in data.problems for name in problem.columns)
        if self._has_environment:
            present[ENVIRONMENTS] = None
        known = ["prompts", "completions", "completion_ids", "label", *present]
        for name, columns in zip(self.functions, self._columns, strict=True):
            for column in columns:
                if column in present:
                    continue
                cause = (
                    "there is no --environment" if column == ENVIRONMENTS else f"{source} has no such column"
                )
                raise UsageError(
                    f"reward is {name!r}, but its parameter {column} cannot be filled: {cause}."
                    f"{suggestion(column, known)} It is called with the keywords {', '.join(known):.400}."
                )

    def __call__(self, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        parts = [part(attempts, step, steps) for part in self._parts]
        if len(parts) == 1 and not self.weights:
            return parts[0]
        weights = list(self.weights) + [1.0] * (len(parts) - len(self.weights))
        columns = [part.values for part in parts]
        values = [_weighted_sum(row, weights) for row in zip(*columns, strict=True)]
        total = Rewards(values, {}, {})
        for title, part in zip(_titles(self.names), parts, strict=True):
            total.metrics |= part.metrics
            total.metrics[f"rewards/{title}"] = mean_of_known(part.values)
            total.extras |= part.extras
            total.parts[title] = part.values
        return total

    def close(self) -> None:
        """Ends the functions' process. Another call starts a new one."""
        if self._process:
            self._process.close()
