"""Answers that are no algebra: a choice, words, a date, a time of day, or a sentence around one value.

Each comparison returns None if the two are not of its form.
"""

import math
import re
from typing import NamedTuple

from fp4rl.tasks.grading.quantities import read_unit
from fp4rl.tasks.grading.words import ARITHMETIC, DENIAL, NUMBER_WORDS, SCALE_WORDS, is_word, plain_text

_LETTER_LABEL = re.compile(r"\( ?([A-Ja-j]) ?\)|([A-Ja-d])\)?")
_CHOICE_OPENING = re.compile(
    r"(?i)(?>(?:(?:the )?(?:correct |right |final )?(?:answer|option|choice)(?: is)?:? )*)"
)
_CHOSEN = re.compile(
    r"[(\[] ?([A-Za-z]) ?[)\]]|([A-Za-z])(?: ?[).:]|$|(?= ?[,;&]| (?:and|or)\b))"
    r"|([B-HJ](?= [\w($])|[A-J](?= [\d($]| [-–—] \w{3}))"
)
_SECOND_CHOICE = re.compile(
    r"(?:^ ?(?:[,;&/] ?(?:and )?|and |(?=.$))|\b(?:or|maybe|perhaps) (?:\w+ )?)"
    r"\(?([A-J]|(?<=\()[a-j]|[b-j])\b|(?<!\S)\(?([A-J])\)"
)
# Before Python 3.11.5, (...)*+ keeps what a failed turn has matched. (?>(...)*) means the same, and works.
_WORDS = re.compile(r"[^\W\d_]++(?>(?:(?:[ '’]|, ?|(?<=\w\w)-(?=\w\w))[^\W\d_]++)*)")
_DASHED = re.compile(r"\d++(?:-\d++){2,}|[A-Z](?:-[A-Z]){2,}")
_CLOCK = re.compile(r"(?i)([01]?\d|2[0-4])(?:: ?([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.? ?m\.?)?")
_VALUE = re.compile(
    r"[-−+]?(?:\\?[$€£])?(?:\d++(?>(?:,\d{3}|\.\d++| \d{3}(?!\d)| ?/ ?\d++| \d++/\d++|:\d\d)*)|\.\d++)(?:\\?%|°)?"
)
_MATH = re.compile(r"(?<!\\)\$([^$]++)\$|\\\((.+?)\\\)")
_COMPARING = re.compile(r"(?i)\b(?:than|over|under|above|below|times|square of|cube of) $|[-−–×÷·] $")
_LONGEST_SENTENCE = 400


def same_choice(answer: str, label: str) -> bool | None:
    if not (wanted := _LETTER_LABEL.fullmatch(plain_text(label))):
        return None
    text = plain_text(answer).replace("**", "")
    opening = _CHOICE_OPENING.match(text)
    if not (chosen := _CHOSEN.match(text, opening.end() if opening else 0)):
        return None
    rest = text[chosen.end() :]
    letter = (chosen[1] or chosen[2] or chosen[3]).upper()
    others = {(found[1] or found[2]).upper() for found in _SECOND_CHOICE.finditer(rest)} - {letter}
    # An option's own text may be "both (A) and (B)".
    is_hedged = others and not re.match(r"(?i) ?(?:both|neither)\b", rest)
    return letter == (wanted[1] or wanted[2]).upper() and not is_hedged


def same_words(answer: str, label: str, is_ordered: bool) -> bool | None:
    """For a label of three or more letters alone, which algebra would take for a product in any order."""

    def entries(text: str) -> list[str]:
        parts = ["".join(part.split()).strip("\"'“”`*.!").casefold() for part in text.split(",")]
        return parts if is_ordered else sorted(parts)

    wanted = plain_text(label).strip("\"'“”")
    is_text = _WORDS.fullmatch(wanted) and re.search(r"[^\W\d_]{3}", wanted.replace(" ", ""))
    if not is_text or wanted.lower() in ("inf", "infinity"):
        return None
    return entries(plain_text(answer).replace(r"\cdot", "")) == entries(wanted)


def same_dashed(answer: str, label: str) -> bool | None:
    """For a label such as 2024-03-05 or B-A-C, which algebra would take for a difference in several orders."""

    def parts(text: str) -> list[str]:
        return [part.strip().lstrip("0") for part in re.split("[-,]", plain_text(text))]

    return parts(answer) == parts(label) if _DASHED.fullmatch(plain_text(label)) else None


class _Time(NamedTuple):
    hour: int
    minute: int | None
    second: int
    half: str | None

    @classmethod
    def of(cls, text: str) -> "_Time | None":
        found = _CLOCK.fullmatch(plain_text(text).replace(" :", ":"))
        if not found:
            return None
        hour, minute, second, half = found.groups()
        return cls(
            int(hour), int(minute) if minute else None, int(second or 0), half.lower() if half else None
        )

    def hours(self) -> set[int]:
        """Those of the day that it may mean."""
        morning = self.hour % 12
        if self.half == "a":
            return {morning}
        if self.half == "p":
            return {morning + 12}
        return {morning, morning + 12} if 1 <= self.hour <= 12 else {self.hour % 24}


def same_time(answer: str, label: str) -> bool | None:
    ours, theirs = _Time.of(answer), _Time.of(label)
    clear = [time for time in (ours, theirs) if time and (time.half or time.minute is not None)]
    if not clear:
        return None
    if ours and theirs:
        has_half = ours.half or theirs.half
        same_hour = bool(ours.hours() & theirs.hours()) if has_half else ours.hour == theirs.hour
        return same_hour and (ours.minute or 0, ours.second) == (theirs.minute or 0, theirs.second)
    # 5:12 is also a ratio in its lowest terms, and 10:20 may answer a label of 1:2.
    may_be_ratio = math.gcd(clear[0].hour, clear[0].minute or 0) == 1 or (clear[0] is ours and ":" in label)
    return None if may_be_ratio and not clear[0].half else False


def _stands_alone(before: str, after: str, words: list[str]) -> bool:
    """Whether the text around a value is prose that leaves the value as it is."""
    has_no_math = re.fullmatch(r"[^\d\\^_+*/<>≤≥≠√π±{}|]*+", before + after)
    has_words = any(map(is_word, words)) or "is" in words
    starts_apart = re.search(r"(?:^|[ (:=≈]|[^\x00-\u2fff])$", before)
    ends_apart = re.match(r"[ .,;)]|$|[^\x00-\u2fff]", after)
    if not (has_no_math and has_words and starts_apart and ends_apart):
        return False
    has_other_number = any(word in NUMBER_WORDS and word != "one" for word in words)
    is_changed = any(map(ARITHMETIC.fullmatch, words)) or _COMPARING.search(before) or " and a " in after
    return not has_other_number and not is_changed


def _unit_in_sentence(after: str) -> str | None:
    """The words after a value that may be its unit. None if what follows it is neither a unit nor prose."""
    following = re.split(r"[.,;:!?()。]", after)[0].split()
    if following:
        is_prose = is_word(following[0]) or following[0] in ("is", "as")
        if not is_prose and not read_unit(" ".join(following[:2])):
            return None
    if after.lstrip().startswith("(") and not read_unit(after.partition(")")[0].strip(" (")):
        return None
    for count in (3, 2, 1):
        unit = " ".join(following[:count])
        if read_unit(unit):
            return unit
    return ""


def value_in_sentence(answer: str) -> str | None:
    """The one value of a sentence that denies nothing, with the words after it that may be its unit."""
    if len(answer) > _LONGEST_SENTENCE:
        return None
    text = plain_text(answer).replace("**", "")
    maths = list(_MATH.finditer(text))
    values = maths or list(_VALUE.finditer(text))
    if DENIAL.search(text) or len(values) != 1:
        return None
    found = values[0]
    before, after = text[: found.start()], text[found.end() :]
    words = re.findall(r"[^\W\d_]+", f"{before} {after}".lower())
    if not _stands_alone(before, after, words):
        return None
    unit = _unit_in_sentence(after)
    if unit is None:
        return None
    if any(word.removesuffix("s") in SCALE_WORDS and word not in unit.lower() for word in words):
        return None
    value = (found[1] or found[2]) if maths else found[0]
    return f"{value} {unit}".strip()
