"""Finding the final answer in a response."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_MARK = re.compile(r"(?i)\banswer[ *_]{0,4}[:：]|(?<!#)####(?!#)")
_NUMBER = re.compile(r"(?<![\d.])-?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?")
_WRAPPERS = (("**", "**"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("`", "`"))


def last_boxed(text: str) -> tuple[int, str | None] | None:
    """Where the last box starts, and what it holds: None if it is never closed."""
    openings = list(_BOX.finditer(text))
    if not openings:
        return None
    opening, depth = openings[-1], 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return opening.start(), text[opening.end() : brace.start()]
    return opening.start(), None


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


def _after_mark(text: str) -> str:
    """The rest of the mark's line, or else the next line that holds anything."""
    return next(
        filter(None, (tidy(line) for line in text.splitlines() if line.strip() not in ("$$", r"\["))), ""
    )


def extract_answer(response: str) -> str | None:
    r"""What follows the last `Answer:` or `####`, or what the last `\boxed{}` holds, whichever comes later."""
    box = last_boxed(response)
    for mark in reversed(list(_MARK.finditer(response))):
        if box is not None and box[0] > mark.start():
            break
        answer = _after_mark(response[mark.end() : mark.end() + 2000])
        # "#### Check" after a box is a Markdown heading, not a second answer.
        is_heading = mark[0] == "####" and box is not None and re.search(r"[A-Za-z]{3}", answer)
        if answer and not is_heading:
            return answer
    return None if box is None or box[1] is None else tidy(box[1]) or None


def last_number(response: str) -> str | None:
    numbers = _NUMBER.findall(response)
    return numbers[-1] if numbers else None
