"""Telling words from runs of variables, and the words that matter to a number."""

import re
import string
import unicodedata

# The inside of a character class.
FRACTION_SIGNS = "¼-¾⅐-⅞"
NUMBER_WORDS = frozenset(
    re.findall(
        r"\w+",
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
        "seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety",
    )
)
SCALE_WORDS = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "k": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "mil": 10**6,
    "mln": 10**6,
    "mn": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "bil": 10**9,
    "bln": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
    "tn": 10**12,
    "quadrillion": 10**15,
    "百": 100,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
DENIAL = re.compile(
    r"(?i)\b(?:not|no|never|cannot|neither|n?or|except|anything but|unlike|instead|wrong|incorrect)\b|n['’]t\b"
)
ARITHMETIC = re.compile(
    r"(?i)(?:pi|plus|minus|negative|divided|factorial|squared|cubed|power|root|sqrt|sin|cos|tan|log|exp|mod|alpha"
    r"|beta|gamma|theta|lambda|half|halves|twice|thirds|fourths|(?:fif|six|seven|eigh|nin|ten|hundred|thousand"
    r"|million)ths)"
)
"""Words that change a number beside them."""

_TEXT_COMMAND = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname)\s*+\{([^{}]*+)\}"
)
_LATEX_SPACE = re.compile(r"(?<!\\)\\[,;: ]|~|\\q?quad\b")
_FULL_WIDTH = re.compile("[\uff01-\uff5e\uffe0-\uffe6]")
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_DASH_AS_MINUS = re.compile(r"(?<![\w)} ])[‐-–](?=[\d$])|(?<=[:,=] )[‐-–](?=[\d$])")


def plain_characters(text: str) -> str:
    """Without what keyboards and word processors add: full-width forms, invisible marks, and a dash for a minus.

    Normalizing all of the text would turn ² into 2.
    """
    narrow = _FULL_WIDTH.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    return _DASH_AS_MINUS.sub("-", _INVISIBLE.sub("", narrow))


def spaced(text: str) -> str:
    """With each run of spaces, LaTeX's included, as one."""
    return " ".join(_LATEX_SPACE.sub(" ", text.replace(r"\!", "")).split())


def plain_text(text: str) -> str:
    r"""Without the wrapping of \text{} and its kin."""
    return spaced(_TEXT_COMMAND.sub(r" \1 ", _TEXT_COMMAND.sub(r" \1 ", text)))


def is_word(letters: str) -> bool:
    """`eggs` is one. `xy`, `abc` and `mnk` are products."""
    if not letters.isascii():
        return letters.isalpha() and not re.search("[Α-ω]", letters)
    if re.fullmatch("[A-Z]{2,}s|US", letters):
        return True
    letters = letters.lower()
    is_run = "".join(sorted(letters)) in string.ascii_lowercase or re.fullmatch("[abcxyz]{3}", letters)
    has_vowel = re.search("[aeiou]|[^x]y[^xz]|^[^x]{2}y$", letters)
    return len(letters) > 2 and bool(has_vowel) and not is_run and not re.search("xy|xz|yz", letters[-2:])
