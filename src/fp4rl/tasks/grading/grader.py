"""The math grader. It looks for the answer in the response alone, never in the prompt."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from fp4rl.tasks.grading.answers import accepted_answers, after_reasoning, extract_answer, last_number, tidy
from fp4rl.tasks.grading.forms import same_choice, same_dashed, same_time, same_words, value_in_sentence
from fp4rl.tasks.grading.order import is_ordered
from fp4rl.tasks.grading.quantities import (
    Quantity,
    bare_number,
    parse_number,
    split_unit,
    without_number_spaces,
)
from fp4rl.tasks.grading.symbolic import symbolically_equal
from fp4rl.tasks.grading.words import plain_characters, spaced

Verdict = Literal["correct", "wrong", "missing", "timeout"]
TIME_LIMIT = 5.0
_STRICT_CHARACTERS = 300


class Grade(NamedTuple):
    verdict: Verdict
    answer: str | None


def _squeezed(text: str) -> str:
    text = re.sub(r"\\(?:left|right)\b", "", re.sub(r"\\[dt]frac", r"\\frac", spaced(text)))
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _as_latex(quantity: Quantity) -> str:
    """math-verify reads 4.5e33 as 4.5 times Euler's number times 33."""
    text = without_number_spaces(quantity.value.replace(r"\$", "").replace("$", " "))
    text = re.sub(r"(?<![\w.])(\d++(?:\.\d++)?)[eE]([+-]?\d++)(?![\w.])", r"\1\\times10^{\2}", text)
    return text if quantity.scale == 1 else rf"({text})\cdot {quantity.scale}"


def _same_quantity(ours: Quantity, theirs: Quantity, in_order: bool, time_limit: float) -> bool | None:
    if ours.unit.conflicts_with(theirs.unit):
        return False
    left, right = bare_number(ours.value), bare_number(theirs.value)
    if left is not None and right is not None:
        return left * ours.scale == right * theirs.scale
    if ours.scale == theirs.scale and _squeezed(ours.value) == _squeezed(theirs.value):
        return True
    return symbolically_equal(_as_latex(ours), _as_latex(theirs), in_order, time_limit)


def _same(answer: str, label: str, in_order: bool, time_limit: float) -> bool | None:
    """None if the time ran out."""
    if _squeezed(answer) == _squeezed(label):
        return True
    for same in (same_choice(answer, label), same_words(answer, label, in_order), same_dashed(answer, label)):
        if same is not None:
            return same
    if parse_number(answer) is None and (value := value_in_sentence(answer)):
        answer = value
    if (same := same_time(answer, label)) is not None:
        return same
    return _same_quantity(split_unit(answer), split_unit(label), in_order, time_limit)


def _verdict(answer: str, labels: Iterable[str], problem: str, time_limit: float) -> Verdict:
    verdict: Verdict = "wrong"
    for label in labels:
        same = _same(answer, label, is_ordered(label, problem), time_limit)
        if same:
            return "correct"
        if same is None:
            verdict = "timeout"
    return verdict


def same_label(first: str, second: str) -> bool:
    """Whether two labels are one text or one number."""
    first, second = plain_characters(first), plain_characters(second)
    if first == second:
        return True
    number = parse_number(first)
    if number is None or number != parse_number(second):
        return False
    return bool(_same(first, second, in_order=True, time_limit=TIME_LIMIT))


def judge_strictly(response: str, label: str) -> Grade:
    """DAPO's rule, for comparing with papers: the last `Answer:` line near the end must equal the label as text."""
    lines = re.findall(r"(?i)Answer\s*:\s*([^\n]+)", response[-_STRICT_CHARACTERS:])
    if not lines:
        return Grade("missing", None)
    return Grade("correct" if _strict_form(lines[-1]) == _strict_form(label) else "wrong", lines[-1].strip())


def _strict_form(text: str) -> str:
    text = re.sub(
        r"\\text\{[^{}]*\}$|\^\{?\\circ\}?|\\\$|\s", "", plain_characters(text).rpartition("=")[2].strip()
    )
    if maths := re.search(r"\$(.*?)\$", text):
        text = maths[1]
    text = re.sub(r"\\(?:boxed|textbf|text)\{(.*)\}", r"\1", text)
    return text.replace(",", "") if text.replace(",", "").isdigit() else text


def judge(
    response: str, label: str, *, problem: str = "", unmarked: bool = False, time_limit: float = TIME_LIMIT
) -> Grade:
    """The verdict and the answer it rests on. If `unmarked`, the answer is the response's last number.

    A response that is nothing but a number, or nothing but the label, needs no mark either. The `problem`'s text
    is read only to learn whether a list may come in any order.
    """
    labels = [tidy(one) for one in accepted_answers(plain_characters(str(label)))]
    response = plain_characters(after_reasoning(response))
    answer = last_number(response) if unmarked else extract_answer(response)
    if answer is None:
        answer = tidy(response)
        is_bare_answer = answer and (answer in labels or parse_number(answer) is not None)
        if not is_bare_answer:
            return Grade("missing", None)
    return Grade(_verdict(answer, labels, problem, time_limit), answer)


def grade(response: str, label: str, *, problem: str = "") -> bool:
    """Whether the response's final answer equals the label. The `problem` may free a list of its order."""
    return judge(response, label, problem=problem).verdict == "correct"
