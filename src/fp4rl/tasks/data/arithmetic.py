"""Built-in addition problems, named arithmetic[:LOW-HIGH][:test]."""

import hashlib
import re

from fp4rl.errors import require
from fp4rl.tasks.problem import Problem

_NAME = re.compile(r"arithmetic(?::(\d{1,9})-(\d{1,9}))?(:test)?")
_TEST_ONE_IN = 8
_MOST_OPERANDS = 1000


def is_arithmetic(name: str) -> bool:
    return name.partition(":")[0] == "arithmetic"


def _is_held_out(a: int, b: int) -> bool:
    return hashlib.sha256(f"{min(a, b)} {max(a, b)}".encode()).digest()[0] % _TEST_ONE_IN == 0


def _addition(a: int, b: int) -> Problem:
    question = [{"role": "user", "content": f"What is {a} + {b}?"}]
    total = str(a + b)
    return Problem(question, label=total, solution=total, answer_is_last_number=True)


def arithmetic_problems(name: str) -> list[Problem]:
    """Operands run from 10 to 49 by default. An eighth of the pairs, in both orders, is only in `:test`."""
    found = _NAME.fullmatch(name)
    require(found is not None, "data", name, "have the form arithmetic[:LOW-HIGH][:test]")
    assert found is not None
    operands = range(int(found[1] or 10), int(found[2] or 49) + 1)
    require(0 < len(operands) <= _MOST_OPERANDS, "data", name, f"have from 1 to {_MOST_OPERANDS} operands")
    is_test = bool(found[3])
    return [_addition(a, b) for a in operands for b in operands if _is_held_out(a, b) == is_test]
