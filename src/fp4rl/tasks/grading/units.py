"""Splitting a unit from its value, and telling whether two units conflict. Nothing is converted."""

import itertools
import re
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


class Unit(NamedTuple):
    measures: tuple[str, ...] = ()
    """The known ones, each by one of its names."""
    things: frozenset[str] = frozenset()
    """Other words, such as what is counted."""

    def conflicts_with(self, other: "Unit") -> bool:
        if not (any(self) and any(other)):
            return False
        if self.measures and other.measures:
            return self.measures != other.measures
        return not (
            self.things and other.things and (self.things <= other.things or other.things <= self.things)
        )


class Quantity(NamedTuple):
    value: str
    unit: Unit = Unit()
    scale: int = 1


def _singular(word: str) -> str:
    return re.sub("(?<=..)(?:ies|ie|y|es|e|s)$", "", word.lower().replace("people", "person"))


def _measure(token: str) -> tuple[str, ...] | None:
    """A single letter's case counts: `N` is a unit and `n` a variable."""
    spellings = (
        [token]
        if len(token) == 1 and token != "L"
        else [token.lower(), re.sub("(?<=..)s$", "", token.lower())]
    )
    return next((_MEASURES[spelling] for spelling in spellings if spelling in _MEASURES), None)


def _canonical(measures: list[str]) -> tuple[str, ...]:
    if measures[:1] and measures[0] in _MONEY:
        return (measures[0],)
    named = [name for name in measures if name != "degree" or not {"celsius", "fahrenheit"} & {*measures}]
    # "square feet" and "feet squared" are one unit, and "per" only counts between two others.
    parts = [sorted(part) for is_per, part in itertools.groupby(named, "per".__eq__) if not is_per]
    return tuple(" ".join(part) for part in parts)


def read_unit(text: str, is_marked: bool = False) -> tuple[Unit, int] | None:
    """The unit and the factor that its words stand for. If it `is_marked` as text, any letters are a word."""
    tokens, scale = [token for token in _TOKEN.findall(text) if token not in ".-"], 1
    while tokens and (
        factor := SCALE_WORDS.get(tokens[0] if tokens[0] == "K" else tokens[0].lower().removesuffix("s"))
    ):
        scale, tokens = scale * factor, tokens[1:]
    measures, things = list[str](), set[str]()
    if (
        DENIAL.search(text)
        or re.search(r"\band an? ", text)
        or (tokens and tokens[0].lower() in ("squared", "cubed", "^2", "^3", "²", "³", "/"))
    ):
        return None
    for index, token in enumerate(tokens):
        word, measure = token.lower(), ("inch",) if tokens == ["in"] else _measure(token)
        if measure:
            measures += measure
        elif (
            ARITHMETIC.fullmatch(word) or word in NUMBER_WORDS - {"one"} or word in SCALE_WORDS.keys() - {"k"}
        ):
            return None
        elif re.fullmatch(r"\^-?\d", token) and index:
            measures.append(token)
        elif word in _FILLERS and (index or len(tokens) > 1 or is_word(word)):
            continue
        elif is_word(token) or (
            token[0].isalpha() and (word not in "eixyz" if is_marked else index and token[1:])
        ):
            things.add(_singular(word))
        else:
            return None
    return Unit(_canonical(measures), frozenset(things)), scale


def _has_variables(value: str) -> bool:
    return bool(
        re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+|(?<=\d)[eEx](?=[+-]?\d)", "", value.rpartition("=")[2]))
    )


def _unit_after(value: str, tail: str) -> tuple[Unit, int] | None:
    is_marked, is_glued = tail[0] in "\\%°", tail[0].isalpha() and tail[0].isascii()
    words = plain_text(re.sub(r"\^ ?\{(-?\d)\}", r"^\1", tail)).replace(r"\%", "%").replace("° ", "°")
    if bracketed := re.fullmatch(r"[(\[]([^()]{2,})[)\]]", words):
        words = bracketed[1]
    if not value or value[-1] in ",=+-*/({" or (not is_marked and _has_variables(value)):
        return None
    first = _TOKEN.findall(words)[0].lower() if words else ""
    if not first or (is_glued and not (first in _GLUED or (len(first) > 2 and _measure(first)))):
        return None
    # In 4 \pi h, the letter is a factor.
    is_letter = len(first) == 1 and first.isascii() and not is_marked
    if is_letter and not _PLAIN_NUMBER.fullmatch(value.rpartition("=")[2].strip()):
        return None
    return read_unit(words, is_marked)


def split_unit(answer: str) -> Quantity:
    r"""A unit is a word or a known symbol after a space, is in brackets or in \text{}, or is a sign such as % or $."""
    text = re.sub(r"\^ ?(?:\{\\circ\}|\\circ)|\\degree\b", "°", _ORDINAL.sub("", spaced(answer)))
    currency = _CURRENCY.match(text)
    text = currency[1] + text[currency.end() :] if currency else text
    quantity = Quantity(text)
    for start in _UNIT_START.finditer(text, max(len(text) - _LONGEST_UNIT, 0)):
        if found := _unit_after(value := text[: start.start()].rstrip(), text[start.start() :]):
            quantity = Quantity(value, *found)
            break
    quantity = quantity._replace(value=quantity.value.replace("°", r"^\circ"))
    return (
        quantity._replace(unit=Unit(_MEASURES[currency[2]], quantity.unit.things)) if currency else quantity
    )
