"""Finding the final answer in a response, and the accepted ones in a label.

Every step takes time in proportion to the text.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from fp4rl.tasks.grading.words import NUMBER_WORDS, plain_text

_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox)\s*+\{)|\\.|[{}]", re.DOTALL)
_MARK = re.compile(
    r"(?i)((?:check|verify|test)\w{0,3} (?:the|our|my|this) )?\banswer[ *_]{0,4}[:：]|(?<!#)####(?!#)"
)
_TAG = re.compile(r"(?i)<(/?)answer>")
_REASONING = re.compile(r"(?i)<(/?)think(?:ing)?>")
_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_WRAPPERS = (("**", "**"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("`", "`"))
_AROUND_A_JOINT = re.compile(r"\\q?quad|\\[][()]|[$*]|\b[A-Za-z](?:_\{?\w\}?)? ?=")
_JOINT = re.compile(r"(?i)[,;/]?(?:and|or(?:maybe|perhaps|possibly)?|and/or)?,?")
_LONGEST_JOINT = 80
_LONGEST_LINE = 2000


class _Span(NamedTuple):
    start: int
    end: int
    held: str | None
    """None for a box that is never closed."""


def _boxes(text: str) -> Iterator[_Span]:
    """Those that hold no other box."""
    opening = None
    depth = 0
    for found in _BOX_OR_BRACE.finditer(text):
        if found[1]:
            opening = found
            depth = 1
        elif opening and found[0] == "{":
            depth += 1
        elif opening and found[0] == "}":
            depth -= 1
            if depth == 0:
                yield _Span(opening.start(), found.end(), text[opening.end() : found.start()])
                opening = None
    if opening:
        yield _Span(opening.start(), opening.end(), None)


def last_boxed(text: str) -> tuple[int, str | None] | None:
    """Where the last box starts, and what it holds: None if it is never closed."""
    boxes = list(_boxes(text))
    return (boxes[-1].start, boxes[-1].held) if boxes else None


def tidy(answer: str) -> str:
    """Drop Markdown emphasis, math delimiters and a closing full stop."""
    for _ in range(4):
        answer = answer.strip().removeprefix("**").removesuffix("**").strip()
        if not answer.endswith(r"\right."):
            answer = answer.removesuffix(".").removesuffix("。")
        for opening, closing in _WRAPPERS:
            inner = answer[len(opening) : -len(closing)]
            if answer.startswith(opening) and answer.endswith(closing) and closing not in inner.strip("$"):
                answer = inner
    return answer.strip()


def after_reasoning(response: str) -> str:
    """What follows the last `</think>`. Reasoning that never ends leaves nothing."""
    tags = list(_REASONING.finditer(response))
    if not tags:
        return response
    is_closed = tags[-1][1] == "/"
    return response[tags[-1].end() :] if is_closed else ""


def is_reasoning(prompt: str) -> bool:
    """Whether a prompt ends by opening the reasoning, as some chat templates do."""
    return prompt.rstrip().lower().endswith(("<think>", "<thinking>"))


def _joins(between: str) -> bool:
    if len(between) > _LONGEST_JOINT:
        return False
    joint = "".join(plain_text(_AROUND_A_JOINT.sub("", between)).split())
    return bool(_JOINT.fullmatch(joint)) and bool(joint or "\n" not in between)


def _final_boxes(text: str) -> _Span | None:
    """Boxes with only a comma, "and" or "or" between them are one list."""
    boxes = list(_boxes(text))
    if not boxes:
        return None
    if boxes[-1].held is None:
        return boxes[-1]
    first = len(boxes) - 1
    while first > 0 and _joins(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    parts = [tidy(box.held or "") for box in boxes[first:]]
    held = ", ".join(parts) if len(set(parts)) > 1 else parts[0]
    return _Span(boxes[first].start, boxes[-1].end, held)


def _last_tags(text: str) -> _Span | None:
    opening = pair = None
    for tag in _TAG.finditer(text):
        if tag[1] != "/":
            opening = tag
        elif opening:
            pair = (opening, tag)
            opening = None
    if pair is None:
        return None
    inner = text[pair[0].end() : pair[1].start()]
    return _Span(pair[0].start(), pair[1].end(), extract_answer(inner) or tidy(inner))


def _after_mark(text: str) -> str:
    """The rest of the mark's line, or else the next line that holds anything."""
    lines = (line for line in _TAG.sub("", text).splitlines() if line.strip() not in ("$$", r"\["))
    return next(filter(None, map(tidy, lines)), "")


def _before_closing_mark(text: str) -> str:
    """Asked to answer after `####`, SmolLM3 often gives its answer first and ends with the bare mark."""
    before, mark, after = text.rpartition("####")
    if not mark or after.strip() or before.endswith("#"):
        return ""
    return tidy(before.rstrip().rpartition("\n")[2][:_LONGEST_LINE])


def _holds_a_value(text: str) -> bool:
    text = plain_text(text).lower()
    if re.search(r"[\d\\=^+/]|^\(?[a-z]\b(?! [a-z']+)(?!')", text):
        return True
    return set(re.findall(r"\w+", text)) <= NUMBER_WORDS


def _overrides(mark: re.Match[str], answer: str, boxed: str) -> bool:
    # "#### Check" is a Markdown heading, and "check the answer:" leads to working.
    if mark[1] or (mark[0] == "####" and re.match(r"(?:\d+[.)] |(?![\d$-])).*?[A-Za-z]{3}", answer)):
        return False
    return _holds_a_value(answer) or (not _holds_a_value(boxed) and len(answer.split()) <= 3)


def extract_answer(response: str) -> str | None:
    r"""What the last `\boxed{}` or `<answer>` tags hold, or what follows a later `Answer:` or `####`.

    Failing those, the line before a `####` that ends the response.
    """
    spans = filter(None, (_final_boxes(response), _last_tags(response)))
    last = max(spans, key=lambda span: span.end, default=None)
    held = last.held if last else None
    marks = list(_MARK.finditer(response, last.end if last else 0))
    # From the end, and with those that only check an answer after all others.
    for mark in sorted(marks, key=lambda mark: (bool(mark[1]), -mark.start())):
        answer = _after_mark(response[mark.end() : mark.end() + _LONGEST_LINE])
        if answer and (not held or _overrides(mark, answer, held)):
            return answer
    return held or _before_closing_mark(response) or None


def last_number(response: str) -> str | None:
    numbers = _NUMBER.findall(response)
    return numbers[-1] if numbers else None


def written_list(text: str) -> list[object] | None:
    """A list in JSON, or as Python prints it into a table's cell."""
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(text))
        # NumPy prints no commas, and Python would read its entries as one.
        if not re.search(r"""['"]\s+['"]|\\[^\\'n]""", text.replace("\\\\", "")):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return list(ast.literal_eval(text))
    return None


def accepted_answers(label: str) -> list[str]:
    """Any entry of a list of strings is right, and so is the list itself. `[1,4]` is an interval."""
    entries = written_list(label.strip()) or []
    texts = [entry for entry in entries if isinstance(entry, str)]
    if len(texts) < len(entries):
        return [label]
    return [*filter(str.strip, texts), label]
