import re

import pytest

from fp4rl.tasks import grade, load_problems
from fp4rl.tasks.grading.grader import judge_strictly


def problems(shared, *names):
    return [problem for name in names for problem in load_problems(shared / "data" / name)]


@pytest.mark.parametrize("names", [("gsm8k/train.jsonl", "gsm8k/test.jsonl"), ("math500/test.jsonl",)])
def test_reference_solutions_are_right(shared, names):
    found = problems(shared, *names)
    assert sum(grade(problem.solution, problem.label) for problem in found) == len(found)


@pytest.mark.parametrize(
    "name", ["gsm8k/test.jsonl", pytest.param("math500/test.jsonl", marks=pytest.mark.slow)]
)
def test_other_problems_labels_are_wrong(shared, name):
    """Problems often share an answer, and then the grader is right to accept it."""
    found = problems(shared, name)
    pairs = [
        (one, found[(index + shift) % len(found)])
        for shift in range(1, 11)
        for index, one in enumerate(found)
    ]
    different = [(one, other) for one, other in pairs if one.label != other.label]
    assert sum(grade(one.solution, other.label) for one, other in different) <= 0.002 * len(different)


REWRITINGS = [
    (r"(-?\d+)", r"\1.0"),
    (r"(-?\d+)", r"x = \1"),
    (r"(\d+)", r"\\frac{\g<1>0}{10}"),
    (r"([1-9]\d{0,2})(\d{3})", r"\1{,}\2"),
    (r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\\frac\{(\d+)\}\{(\d+)\}", r"\\dfrac{\g<1>0}{\g<2>0}"),
    (r"(\d+)\\sqrt\{(\d+)\}", r"\\sqrt{\2} \\cdot \1"),
    (r"(\d+)\^\\circ", r"\1"),
    (r"\((-?\d+), ?(-?\d+)\)", r"\\left( \1 , \2 \\right)"),
    (r"(\d+) ?\+ ?(\d+)i", r"\2i + \1"),
]


@pytest.mark.parametrize(("pattern", "rewritten"), REWRITINGS)
def test_equivalent_rewritings_are_right(shared, pattern, rewritten):
    labels = {problem.label for problem in problems(shared, "math500/test.jsonl")}
    matches = [found for label in labels if (found := re.fullmatch(pattern, label))]
    assert matches
    assert [
        found[0] for found in matches if not grade(f"\\boxed{{{found.expand(rewritten)}}}", found[0])
    ] == []


@pytest.mark.parametrize(
    ("response", "label", "verdict"),
    [
        ("So.\nAnswer: 34", "34", "correct"),
        ("Answer: $\\boxed{1,000}$", "1000", "correct"),
        ("Answer: 34.", "34", "wrong"),
        ("**Answer:** 34", "34", "wrong"),
        ("**Answer: 34**", "34", "wrong"),
        ("Answer: 25", "025", "wrong"),
        ("Answer: 27", "27.0", "wrong"),
        ("\\boxed{34}", "34", "missing"),
        ("Answer: 34\n" + "x" * 300, "34", "missing"),
    ],
)
def test_the_strict_grader_is_stricter(response, label, verdict):
    assert judge_strictly(response, label).verdict == verdict and grade(response, label)
