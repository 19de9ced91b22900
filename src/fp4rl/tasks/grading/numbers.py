"""Reading an answer as an exact rational number, if it is one."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from fp4rl.tasks.grading.units import split_unit
from fp4rl.tasks.grading.words import FRACTION_SIGNS, spaced

_DECIMAL = r"[+-]?(?:\d++(?:\.\d*+)?|\.\d++)"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})++(?:\.\d*+)?")
_EXPONENT = r"[+-]?\d{1,4}"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]({_EXPONENT})|(?:\\times|\\cdot|×|\*|x)10\^(?:\{{({_EXPONENT})\}}|({_EXPONENT})))?"
)
_FRACTION = re.compile(rf"([+-]?)(\d*+)\\[dt]?frac(?:\{{({_DECIMAL})\}}|(\d))(?:\{{({_DECIMAL})\}}|(\d))")
_SLASHED = re.compile(rf"({_DECIMAL})/({_DECIMAL})")
# A number that is no exponent, index or argument.
_FREE = r"(?<![\w.^_])(?<!frac )(?<!sqrt )"
_SPACED_THOUSANDS = re.compile(rf"{_FREE}(?<!\d )[1-9]\d{{0,2}}(?: \d{{3}})++(?![\d/]| \d)")
_MIXED = re.compile(rf"{_FREE}(\d++) (\d++) ?/ ?(\d++)(?!\.\d)")
_FRACTION_SIGN = re.compile(f"[{FRACTION_SIGNS}]")
_SIDE_BY_SIDE = re.compile(rf"{_FREE}(\d[\d.]*+) (?=\d)")


def without_number_spaces(text: str) -> str:
    """`12 500` is one number, `2 1/4` a mixed one, and `3 4` a list. math-verify would add up their parts."""
    text = _FRACTION_SIGN.sub(
        lambda sign: " " + unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/"), text
    )
    text = spaced(text).replace("−", "-").replace("{,}", ",")
    text = _SPACED_THOUSANDS.sub(lambda found: found[0].replace(" ", ""), text)
    return _SIDE_BY_SIDE.sub(r"\1, ", _MIXED.sub(r"\1\\frac{\2}{\3}", text))


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(digits))


def bare_number(text: str) -> Fraction | None:
    """Integers of any size, decimals, scientific notation, and plain or mixed fractions."""
    text = re.sub(r"(?<![\d,]) | (?!\d)", "", without_number_spaces(text))
    if _GROUPED.fullmatch(text):
        text = text.replace(",", "")
    if found := _SCIENTIFIC.fullmatch(text):
        return _exact(found[1]) * Fraction(10) ** int(found[2] or found[3] or found[4] or 0)
    if found := _FRACTION.fullmatch(text):
        top, bottom = _exact(found[3] or found[4]), _exact(found[5] or found[6])
        if found[2] and not 0 < top < bottom:
            return None
        top = (top + bottom * _exact(found[2] or "0")) * (-1 if found[1] == "-" else 1)
    elif found := _SLASHED.fullmatch(text):
        top, bottom = _exact(found[1]), _exact(found[2])
    else:
        return None
    return top / bottom if bottom else None


def parse_number(answer: str) -> Fraction | None:
    """A number with or without a unit. A word such as `million` multiplies it."""
    quantity = split_unit(answer)
    number = bare_number(quantity.value)
    return None if number is None else number * quantity.scale
