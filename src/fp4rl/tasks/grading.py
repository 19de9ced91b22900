"""The math grader. It reads the response alone, never the prompt."""

import re
from typing import Literal, NamedTuple

from fp4rl.tasks.answers import extract_answer, last_number, tidy
from fp4rl.tasks.numbers import parse_number
from fp4rl.tasks.symbolic import symbolically_equal

Verdict = Literal["correct", "wrong", "missing", "timeout"]
TIME_LIMIT = 5.0
_STRICT_CHARACTERS = 300


class Grade(NamedTuple):
    verdict: Verdict
    answer: str | None


def _squeezed(text: str) -> str:
    text = re.sub(r"\\(?:left|right)\b|\\[!,;: ]", "", re.sub(r"\\[dt]frac", r"\\frac", text))
    return re.sub(r"(?<![\d\s])\s+|\s+(?![\d\s])", "", text)


def _as_latex(text: str) -> str:
    """math-verify reads 4.5e33 as 4.5 times Euler's number times 33."""
    text = text.replace("$", " ").replace("\\ ", " ")
    return re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([+-]?\d+)(?![\w.])", r"\1\\times10^{\2}", text)


def _compare(answer: str, label: str, time_limit: float) -> Verdict:
    ours, theirs = parse_number(answer), parse_number(label)
    if ours is not None and theirs is not None:
        return "correct" if ours == theirs else "wrong"
    if _squeezed(answer) == _squeezed(label):
        return "correct"
    same = symbolically_equal(_as_latex(answer), _as_latex(label), time_limit)
    return "timeout" if same is None else "correct" if same else "wrong"


def same_label(first: str, second: str) -> bool:
    """Whether two labels are one text or one number."""
    return first == second or ((number := parse_number(first)) is not None and number == parse_number(second))


def judge_strictly(response: str, label: str) -> Grade:
    """DAPO's rule, for comparing with papers: the last `Answer:` line near the end must equal the label as text."""
    lines = re.findall(r"(?i)Answer\s*:\s*([^\n]+)", response[-_STRICT_CHARACTERS:])
    if not lines:
        return Grade("missing", None)
    return Grade("correct" if _strict_form(lines[-1]) == _strict_form(label) else "wrong", lines[-1].strip())


def _strict_form(text: str) -> str:
    text = re.sub(r"\\text\{[^{}]*\}$|\^\{?\\circ\}?|\\\$|\s", "", text.rpartition("=")[2].strip())
    if maths := re.search(r"\$(.*?)\$", text):
        text = maths[1]
    text = re.sub(r"\\(?:boxed|textbf|text)\{(.*)\}", r"\1", text)
    return text.replace(",", "") if text.replace(",", "").isdigit() else text


def judge(response: str, label: str, *, unmarked: bool = False, time_limit: float = TIME_LIMIT) -> Grade:
    """The verdict and the answer it rests on. If `unmarked`, the answer is the response's last number.

    A response that is nothing but a number, or nothing but the label, needs no mark either.
    """
    label = tidy(str(label))
    answer = last_number(response) if unmarked else extract_answer(response)
    if answer is None and (bare := tidy(response)) and (bare == label or parse_number(bare) is not None):
        answer = bare
    return Grade("missing", None) if answer is None else Grade(_compare(answer, label, time_limit), answer)


def grade(response: str, label: str) -> bool:
    """Whether the response's final answer equals the label."""
    return judge(response, label).verdict == "correct"
