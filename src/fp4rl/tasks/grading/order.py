"""Whether the order of a list's entries counts. It does, unless the label or the problem tells otherwise."""

import re

_SET_LABEL = re.compile(r"\\\{|\\pm|\\mp|\\cup|±|[^,] or |\{ ?or ?\}|^\{.*\}$")
_WAIVES_ORDER = re.compile(
    r"(?i)\b(?:any|either|no particular) order\b|\border (?:does not|doesn['’]t|is not important)\b"
)
_ASKS_FOR_ORDER = re.compile(
    r"(?i)\b(?:sort(?:ed)?|(?:re)?arrange|rank|reverse|respectively|(?:a|de)scending|alphabeti\w+|order the\w*"
    r"|in (?!some|any|either|no )(?:\w+[ -]){0,2}order|(?:\w+est|least|low|high) (?:to|(?:\w+ )?first)"
    r"|(?:small|larg)er (?:\w+ )?first|(?:start|beginn)ing with)\b|从.到.|排序|排列|顺序|依次|分别"
)
_ASKS_FOR_A_SET = re.compile(
    r"(?i)\b(?:find|determine|compute|enter|list|give|name|select|(?:what|which) are|for (?:what|which)) "
    r"(?:all|every|(?:the )?(?:\w+ ){0,2}(?:possible|roots|zeroe?s|solutions|factors|divisors|pairs|triples)"
    r"|(?:the )?(?:\w+ )?values of \W{0,2}[a-z]\b(?!\W{0,2}(?:[,(]|and )))\b|所有|解方程(?!组)"
)
_SEVERAL_UNKNOWNS = re.compile(r"(?<![Ff]or )\ball (?:\w+ ){0,4}\$?[a-z]\$?(?:, ?| and )\$?[a-z]\b")
_VARIABLE = re.compile(r"(?<![A-Za-z\\])[b-z](?![A-Za-z])")


def _solves_for_one_unknown(problem: str) -> bool:
    return "solve" in problem.lower() and "=" in problem and len(set(_VARIABLE.findall(problem))) == 1


def is_ordered(label: str, problem: str) -> bool:
    if _SET_LABEL.search(label):
        return False
    if _ASKS_FOR_ORDER.search(problem):
        return True
    if _WAIVES_ORDER.search(problem):
        return False
    # "Find all a and b" is answered by one value of each, unless the label lists pairs.
    if _SEVERAL_UNKNOWNS.search(problem) and "(" not in label:
        return True
    return not (_ASKS_FOR_A_SET.search(problem) or _solves_for_one_unknown(problem))
