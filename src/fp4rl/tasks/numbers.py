"""Reading an answer as an exact rational number, if it is one."""

import re
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_EXPONENT = r"[+-]?\d{1,4}"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]({_EXPONENT})|(?:\\times|\\cdot|×|\*|x)10\^(?:\{{({_EXPONENT})\}}|({_EXPONENT})))?"
)
_FRACTION = re.compile(rf"([+-]?)\\[dt]?frac(?:\{{({_DECIMAL})\}}|(\d))(?:\{{({_DECIMAL})\}}|(\d))")
_SLASHED = re.compile(rf"({_DECIMAL})/({_DECIMAL})")
_DECORATION = re.compile(r"\\[!,;: ]|\\?\$|\\?%$|\^\{?\\circ\}?$|°$")
_UNIT = re.compile(r"(?:\s+[A-Za-z]{2,}){1,3}$|\\(?:text|mbox|mathrm)\{[A-Za-z ./]{2,}\}$")
# Words that change the number they follow, so they are no unit.
_ARITHMETIC_WORDS = re.compile(
    r"(?i)\b(?:pi|hundred|thousand|[mb]illion|trillion|squared|cubed|factorial|or|not)\b"
)


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(digits))


def parse_number(answer: str) -> Fraction | None:
    """Integers of any size, decimals, scientific notation and plain fractions, with or without a unit."""
    text = answer.strip().replace("−", "-").replace("{,}", ",")
    if (unit := _UNIT.search(text[-80:])) and not _ARITHMETIC_WORDS.search(unit[0]):
        text = text.removesuffix(unit[0])
    text = re.sub(r"(?<![\d,\s])\s+|\s+(?![\d\s])", "", _DECORATION.sub("", text.strip()).strip())
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    if found := _SCIENTIFIC.fullmatch(text):
        return _exact(found[1]) * Fraction(10) ** int(found[2] or found[3] or found[4] or 0)
    if found := _FRACTION.fullmatch(text):
        top = _exact(found[2] or found[3]) * (-1 if found[1] == "-" else 1)
        bottom = _exact(found[4] or found[5])
    elif found := _SLASHED.fullmatch(text):
        top, bottom = _exact(found[1]), _exact(found[2])
    else:
        return None
    return top / bottom if bottom else None
