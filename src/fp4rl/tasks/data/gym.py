"""reasoning-gym's tasks, named gym:NAME[:SETTING=VALUE,...][@test], and the reward that its scorers give."""

import functools
import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

import yaml

from fp4rl.errors import UsageError, suggestion
from fp4rl.tasks.grading.answers import extract_answer
from fp4rl.tasks.problem import Problem
from fp4rl.tasks.user_code import Overdue, alarm

_NAME = re.compile(r"gym:(\w+)(?::([^@]*))?(?:@(train|test))?")
_INSTRUCTION = "Give the final answer between <answer> and </answer>."
_SIZE = 2000
_TEST_SIZE = 200
# Problem i is drawn with seed + i, so a held-out set needs a seed far away.
_TEST_SEED = 1 << 30
_SECONDS_A_SCORE = 5.0
_EVALUATES = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
_LITERAL = re.compile(r"""(?:[\s\d\[\],-]|"\w*"|'\w*')*|[\w\s]*""", re.ASCII)
_FORMULA = re.compile(
    r"(?:[\s\d+*/^().=-]|(?<![A-Za-z])(?:a?(?:sin|cos|tan)h?|exp|log|ln|sqrt|pi|[A-Za-z])(?![A-Za-z]))*",
    re.ASCII,
)


def is_gym(source: str) -> bool:
    return source.startswith("gym:")


@functools.cache
def _task(source: str, is_test: bool = False) -> Any:
    if not (found := _NAME.fullmatch(source)):
        raise UsageError(f"data is {source!r}, but must have the form gym:NAME[:SETTING=VALUE,...][@test].")
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            import reasoning_gym
    except ImportError:
        raise UsageError(f"data is {source!r}, but that needs an extra: pip install 'fp4rl[gym]'.") from None
    name = found[1]
    known = reasoning_gym.factory.DATASETS
    if name not in known:
        raise UsageError(f"data is {source!r}, but reasoning-gym has no such task.{suggestion(name, known)}")
    try:
        stated = yaml.safe_load("{" + re.sub(r"(^|,)\s*(\w+)=", r"\1 \2: ", found[2] or "") + "}")
        settings = {"size": _TEST_SIZE if is_test else _SIZE, "seed": 0} | stated
        settings["seed"] += _TEST_SEED if is_test else 0
        return reasoning_gym.create_dataset(name, **settings)
    except Exception as error:  # Each task checks its settings in its own way.
        _, config_class = known[name]
        names = ", ".join(inspect.signature(config_class).parameters)
        reason = " ".join(str(error).split())
        raise UsageError(
            f"data is {source!r}, but the task refuses that: {reason}. Its settings are {names}."
        ) from None


def _entries(source: str, is_test: bool) -> dict[str, Any]:
    task = _task(source, is_test)
    try:
        return {entry["question"]: entry for entry in task}
    except Exception as error:
        raise UsageError(f"data is {source!r}, but the task cannot make its problems: {error}") from None


def gym_problems(source: str) -> list[Problem]:
    """Distinct ones. A test set leaves out the questions that the training set of the same settings has."""
    is_test = source.endswith("@test")
    entries = _entries(source, is_test)
    trained = _entries(source, is_test=False) if is_test else {}
    if entries and entries.keys() <= trained.keys():
        raise UsageError(f"data is {source!r}, but the task has so few problems that none is held out.")
    return [
        Problem(
            [{"role": "user", "content": f"{question.rstrip()}\n\n{_INSTRUCTION}"}],
            str(entry["answer"] or ""),
            columns={**entry, "gym_task": source},
        )
        for question, entry in entries.items()
        if question not in trained
    ]


@functools.cache
def _evaluates_answers(source: str) -> bool:
    return bool(_EVALUATES.search(inspect.getsource(_task(source).score_answer)))


def _score(source: str, text: str, entry: dict[str, Any]) -> float:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    task = _task(source)
    answer = inside.strip() if opened and closed else extract_answer(text)
    if not answer:
        return 0.0
    # Several scorers run an answer as Python. They get only lists and formulas, which can call nothing.
    is_harmless = answer == entry["answer"] or _LITERAL.fullmatch(answer) or _FORMULA.fullmatch(answer)
    if not is_harmless and _evaluates_answers(source):
        return 0.0
    try:
        with alarm(_SECONDS_A_SCORE):
            return float(task.score_answer(answer, entry))
    except (Overdue, Exception):  # Some scorers raise on an answer that they cannot read.
        return 0.0


def gym(completions: Sequence[Any], gym_task: Sequence[str], log_metric: Any, **columns: Any) -> list[float]:
    """1 for full marks, and else 0: the scorers' partial credit goes to any text that contains the answer."""
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    scores = [
        _score(source, text, {name: columns[name][at] for name in ("question", "answer", "metadata")})
        for at, (source, text) in enumerate(zip(gym_task, texts, strict=True))
    ]
    log_metric("gym_score", sum(scores) / len(scores))
    return [float(score >= 1) for score in scores]
