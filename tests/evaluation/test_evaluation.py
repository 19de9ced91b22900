import itertools
import json

import pytest

from fp4rl.evaluation import Evaluation, mean_across_sets
from fp4rl.evaluation.accuracy import pass_at, wilson_interval
from fp4rl.tasks import Problem, PromptSettings
from fp4rl.tasks.rewards.attempts import Attempt
from fp4rl.tasks.rewards.built_in import grade_attempt
from tests.support.commands import results, status, write_rows


@pytest.mark.parametrize(("k", "right"), list(itertools.product([1, 2, 6], [0, 1, 4, 6])))
def test_pass_at_k_equals_counting(k, right):
    draws = list(itertools.combinations(range(6), k))
    assert pass_at(k, 6, right) == pytest.approx(sum(min(draw) < right for draw in draws) / len(draws))


@pytest.mark.parametrize(("right", "count"), [(0, 30), (7, 30), (40, 40), (250, 500)])
def test_intervals_equal_scipys(right, count):
    theirs = pytest.importorskip("scipy.stats").binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(list(theirs), abs=1e-6)


def test_failures_are_counted_apart_and_sets_weigh_the_same():
    texts = [("Answer: 1", True), ("Answer: 2", True), ("no idea", True), ("Answer: 1", False)]
    attempts = [Attempt(Problem([], "1"), text, [], finished) for text, finished in texts]
    large, small = (
        Evaluation(part, list(map(grade_attempt, part)), 2).summary() for part in (attempts, attempts[:2])
    )
    counts = [large[name] for name in ("problems", "correct", "wrong", "missing", "truncated", "timeout")]
    assert counts == [2, 1, 1, 1, 1, 0] and (large["accuracy"], large["pass_at_k"]) == (0.25, 0.5)
    assert mean_across_sets([large, small])["accuracy"] == 0.375


def test_the_command_agrees_with_its_file_of_responses(tiny_model, tmp_path, device):
    sets, path = ["arithmetic:0-9", "arithmetic:0-9:test"], tmp_path / "responses.jsonl"
    command = (
        "eval",
        "--model",
        tiny_model,
        "--data",
        *sets,
        "--samples",
        4,
        "--max-new-tokens",
        4,
        "--device",
        device,
    )
    result = results(tmp_path, *command, "--top-p", 0.9, "--max-problems", 40, "--responses", path)
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert result["recipe"] == "nvfp4-hopper-w4a8" and [
        result["sets"][name]["problems"] for name in sets
    ] == [40, 16]
    for name in sets:
        own = [row for row in rows if row["data"] == name]
        assert all(str(sum(map(int, row["prompt"][8:-1].split("+")))) == row["label"] for row in own)
        # The model may write 07 for 7.
        right = [
            row for row in own if str(row["answer"]).isdigit() and int(row["answer"]) == int(row["label"])
        ]
        assert result["sets"][name]["accuracy"] == len(right) / len(own)
    assert result["sets"][sets[0]]["accuracy"] > 0
    assert results(tmp_path, *command, "--grader", "dapo", "--recipe", "bf16")["mean"]["accuracy"] == 0
    assert status(*command, "--responses", path) == 2


def test_repeated_rows_count_once(tiny_model, shared, tmp_path):
    path = shared / "data/aime2024/aime-2024.parquet"
    (summary,) = results(tmp_path, "eval", "--model", tiny_model, "--data", path, "--max-new-tokens", 1)[
        "sets"
    ].values()
    assert summary["problems"] == 30 and summary["accuracy_interval"] == wilson_interval(
        summary["accuracy"], 30
    )


def test_with_last_number_a_response_needs_no_answer_format(tmp_path):
    data = str(write_rows(tmp_path / "problems.jsonl", [{"question": "What is 2 + 3?", "answer": "5"}]))
    for last_number, verdict in ((False, "missing"), (True, "correct")):
        settings = PromptSettings(last_number=last_number)
        (problem,) = settings.load(data).problems
        assert grade_attempt(Attempt(problem, "2 and 3 make 5 in all.", [], True)).verdict == verdict
        assert (settings.messages(problem) == problem.messages) == last_number
