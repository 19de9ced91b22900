"""Reading an answer as a value with a unit, and the value as an exact rational number. No unit is converted."""

import itertools
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from fp4rl.tasks.grading.words import (
    ARITHMETIC,
    DENIAL,
    FRACTION_SIGNS,
    NUMBER_WORDS,
    SCALE_WORDS,
    is_word,
    plain_text,
    spaced,
)

_SPELLINGS = (
    "second s sec; millisecond ms; minute min; hour h hr; day; week wk; month mo; year yr; "
    "meter m metre; centimeter cm centimetre; millimeter mm millimetre; kilometer km kilometre; nanometer nm; "
    "decimeter dm; inch inches; foot ft feet; yard yd; mile mi; acre; hectare ha; unit; "
    "gram g gm; kilogram kg kilo; milligram mg; pound lb £; ounce oz; ton tonne; "
    "liter l litre; milliliter ml millilitre cc; gallon gal; quart qt; pint pt; cup; "
    "dollar $ usd; cent ¢; euro € eur; yen ¥; rupee ₹ rs; percent % pct; degree ° deg; radian rad; "
    "celsius °c; fahrenheit °f; kelvin K; newton N; joule J; kilojoule kj; watt W; kilowatt kw; kwh; volt V; "
    "ohm; hertz hz; pascal pa; kpa; ev; mol mole; calorie cal; kcal; kb; mb; gb; tb; am; pm"
)
_MEASURES: dict[str, tuple[str, ...]] = {
    name: (names.split()[0],) for names in _SPELLINGS.split("; ") for name in names.split()
}
_MEASURES |= {"mph": ("mile", "per", "hour")} | dict.fromkeys(
    ("kph", "kmph", "kmh"), ("kilometer", "per", "hour")
)
_MEASURES |= dict.fromkeys(("per", "/"), ("per",))
_MEASURES |= dict.fromkeys(("square", "sq", "squared", "²", "^2"), ("2",))
_MEASURES |= dict.fromkeys(("cubic", "cu", "cubed", "³", "^3"), ("3",))
_MONEY = {"dollar", "cent", "euro", "yen", "rupee", "pound"}
_FILLERS = frozenset(re.findall(r"\w+", "a an the of in on at to for by is are left total each all more now"))
_TOKEN = re.compile(r"°[CF]\b|\^-?\d|[^\W\d_²³]+(?:['’]s|-[^\W\d_]{3,})?|\S")
_CURRENCY = re.compile(r"([+-]?) ?\\?([$€£¥₹]) ?")
_ORDINAL = re.compile(r"(?<=\d)(?:\^\{?)?(?:\\(?:text|mathrm|mbox)\{)?(?:st|nd|rd|th)\b\}{0,2}")
_UNIT_START = re.compile(
    r"(?<=[\d})!a-z]) (?=[^\W\d]|[(\[$€£¥₹¢])"
    rf"|(?<=\d)(?=[^\W\d{FRACTION_SIGNS}]|\()|\\(?:text|mbox|mathrm)|\\?%|°"
)
_LONGEST_UNIT = 80
# Against a digit, most symbols are products: 3mg, 2ms.
_GLUED = {"cm", "km", "mm", "kg", "ml", "ft", "lb", "oz", "hr", "am", "pm"}
_PLAIN_NUMBER = re.compile(
    r"[+-]?[\d., /]*+(?:\\[dt]?frac[{}\d]++|(?:[eE]|(?:\\times|\\cdot|×) ?10\^)[{}\d+-]++)?"
)

_DECIMAL = r"[+-]?(?:\d++(?:\.\d*+)?|\.\d++)"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?>(?:[,'’]\d{3})+)(?:\.\d*+)?")
_EXPONENT = r"[+-]?\d{1,4}"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]({_EXPONENT})|(?:\\times|\\cdot|×|\*|x)10\^(?:\{{({_EXPONENT})\}}|({_EXPONENT})))?"
)
_FRACTION = re.compile(rf"([+-]?)(\d*+)\\[dt]?frac(?:\{{({_DECIMAL})\}}|(\d))(?:\{{({_DECIMAL})\}}|(\d))")
_SLASHED = re.compile(rf"({_DECIMAL})/({_DECIMAL})")
# A number that is no exponent, index or argument.
_FREE = r"(?<![\w.^_])(?<!frac )(?<!sqrt )"
_SPACED_THOUSANDS = re.compile(rf"{_FREE}(?<!\d )[1-9]\d{{0,2}}(?>(?: \d{{3}})+)(?![\d/]| \d)")
_MIXED = re.compile(rf"{_FREE}(\d++) (\d++) ?/ ?(\d++)(?!\.\d)")
_FRACTION_SIGN = re.compile(f"[{FRACTION_SIGNS}]")
_SIDE_BY_SIDE = re.compile(rf"{_FREE}(\d[\d.]*+) (?=\d)")


class Unit(NamedTuple):
    measures: tuple[str, ...] = ()
    """The known ones, each by one of its names."""
    things: frozenset[str] = frozenset()
    """Other words, such as what is counted."""

    def conflicts_with(self, other: "Unit") -> bool:
        if self == Unit() or other == Unit():
            return False
        if self.measures and other.measures:
            return self.measures != other.measures
        if self.things and other.things:
            return not (self.things <= other.things or other.things <= self.things)
        return True


class Quantity(NamedTuple):
    value: str
    unit: Unit = Unit()
    scale: int = 1


def _singular(word: str) -> str:
    return re.sub("(?<=..)(?:ies|ie|y|es|e|s)$", "", word.lower().replace("people", "person"))


def _measure(token: str) -> tuple[str, ...] | None:
    """A single letter's case counts: `N` is a unit and `n` a variable."""
    if len(token) == 1 and token != "L":
        return _MEASURES.get(token)
    word = token.lower()
    return _MEASURES.get(word) or _MEASURES.get(re.sub("(?<=..)s$", "", word))


def _canonical(measures: list[str]) -> tuple[str, ...]:
    if measures and measures[0] in _MONEY:
        return (measures[0],)
    if "celsius" in measures or "fahrenheit" in measures:
        measures = [name for name in measures if name != "degree"]
    # "square feet" and "feet squared" are one unit, and "per" only counts between two others.
    runs = itertools.groupby(measures, lambda name: name == "per")
    return tuple(" ".join(sorted(run)) for is_per, run in runs if not is_per)


def _scale_of(token: str) -> int | None:
    """A capital K is kelvin."""
    return None if token == "K" else SCALE_WORDS.get(token.lower().removesuffix("s"))


def _changes_a_number(word: str) -> bool:
    if word in ("one", "k"):
        return False
    return bool(ARITHMETIC.fullmatch(word)) or word in NUMBER_WORDS or word in SCALE_WORDS


def _names_a_thing(token: str, is_marked: bool, is_first: bool) -> bool:
    if is_word(token):
        return True
    if not token[0].isalpha():
        return False
    if len(token) == 1:
        # Right after a number, other letters may be factors or magnitudes, as in 5M.
        return is_marked and (token in "ACFHΩ" or not is_first)
    return is_marked or not is_first


def read_unit(text: str, is_marked: bool = False) -> tuple[Unit, int] | None:
    """The unit and the factor that its words stand for. If it `is_marked` as text, any letters are a word."""
    tokens = [token for token in _TOKEN.findall(text) if token not in ".-"]
    scale = 1
    while tokens and (factor := _scale_of(tokens[0])):
        scale *= factor
        tokens = tokens[1:]
    if DENIAL.search(text) or re.search(r"\band an? ", text):
        return None
    if tokens and tokens[0].lower() in ("squared", "cubed", "^2", "^3", "²", "³", "/"):
        return None
    measures: list[str] = []
    things: set[str] = set()
    for index, token in enumerate(tokens):
        word = token.lower()
        is_first = index == 0
        measure = ("inch",) if tokens == ["in"] else _measure(token)
        if measure:
            measures += measure
        elif _changes_a_number(word):
            return None
        elif re.fullmatch(r"\^-?\d", token) and not is_first:
            measures.append(token)
        elif word in _FILLERS and (len(tokens) > 1 or is_word(word)):
            continue
        elif _names_a_thing(token, is_marked, is_first):
            things.add(_singular(word))
        else:
            return None
    return Unit(_canonical(measures), frozenset(things)), scale


def _has_variables(value: str) -> bool:
    right_side = value.rpartition("=")[2]
    without_notation = re.sub(r"\\[A-Za-z]+|(?<=\d)[eEx](?=[+-]?\d)", "", right_side)
    return bool(re.search(r"[A-Za-z]", without_notation))


def _unit_after(value: str, tail: str) -> tuple[Unit, int] | None:
    is_marked = tail[0] in "\\%°"
    is_glued = tail[0].isalpha() and tail[0].isascii()
    words = plain_text(re.sub(r"\^ ?\{(-?\d)\}", r"^\1", tail)).replace(r"\%", "%").replace("° ", "°")
    if bracketed := re.fullmatch(r"[(\[]([^()]{2,})[)\]]", words):
        words = bracketed[1]
    if not value or value[-1] in ",=+-*/({" or (not is_marked and _has_variables(value)):
        return None
    if not words:
        return None
    first = _TOKEN.findall(words)[0].lower()
    may_be_glued = first in _GLUED or (len(first) > 2 and _measure(first))
    if is_glued and not may_be_glued:
        return None
    # In 4 \pi h, the letter is a factor.
    is_letter = len(first) == 1 and first.isascii() and not is_marked
    if is_letter and not _PLAIN_NUMBER.fullmatch(value.rpartition("=")[2].strip()):
        return None
    return read_unit(words, is_marked)


def _split_at_unit(text: str) -> Quantity:
    for start in _UNIT_START.finditer(text, max(len(text) - _LONGEST_UNIT, 0)):
        value = text[: start.start()].rstrip()
        if found := _unit_after(value, text[start.start() :]):
            return Quantity(value, *found)
    return Quantity(text)


def split_unit(answer: str) -> Quantity:
    r"""A unit is a word or a known symbol after a space, is in brackets or in \text{}, or is a sign such as % or $."""
    text = re.sub(r"\^ ?(?:\{\\circ\}|\\circ)|\\degree\b", "°", _ORDINAL.sub("", spaced(answer)))
    currency = _CURRENCY.match(text)
    if currency:
        text = currency[1] + text[currency.end() :]
    value, unit, scale = _split_at_unit(text)
    # $5 m and 5K may be five million and five thousand.
    is_glued = not text[len(value) :].replace(r"\text{ ", " ").startswith(" ")
    if (currency and unit.measures == ("meter",)) or (
        unit.measures == ("kelvin",) and (currency or is_glued)
    ):
        return Quantity(text)
    if currency:
        unit = Unit(_MEASURES[currency[2]], unit.things)
    return Quantity(value.replace("°", r"^\circ"), unit, scale)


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
    # Accounting software writes the sign last.
    if text.endswith("-"):
        text = "-" + text[:-1]
    if _GROUPED.fullmatch(text):
        text = re.sub("[,'’]", "", text)
    if found := _SCIENTIFIC.fullmatch(text):
        return _exact(found[1]) * Fraction(10) ** int(found[2] or found[3] or found[4] or 0)
    if found := _FRACTION.fullmatch(text):
        sign, whole = found[1], found[2]
        top = _exact(found[3] or found[4])
        bottom = _exact(found[5] or found[6])
        if whole and not 0 < top < bottom:
            return None
        top += bottom * _exact(whole or "0")
        if sign == "-":
            top = -top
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
