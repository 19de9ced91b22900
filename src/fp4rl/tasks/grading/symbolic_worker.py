"""The worker that loads math-verify. Its forks compare answers, and die if one takes too long.

It is loaded as a file and imports nothing of fp4rl.tasks, which would slow its start.
"""

import contextlib
import dataclasses
import functools
import logging
import resource
import signal
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import math_verify
import sympy
from math_verify import grader

from fp4rl.processes.child import reply, serve_forks, serve_requests

_MEMORY_BYTES = 4 << 30
_DIGITS = 12
_DEFAULT = math_verify.LatexExtractionConfig()
# Its list of units holds t, m, s and other variables, so units are split off before it sees an answer.
_EXTRACTION = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=dataclasses.replace(_DEFAULT.normalization_config, units=False),
)
_within_its_tolerance = grader.sympy_numeric_eq


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sympy.Expr) and not value.is_Matrix and not value.has(sympy.UnevaluatedExpr)


def _numerically_equal(a: Any, b: Any, *tolerances: int) -> bool:
    """math-verify's tolerances are absolute, so all tiny values would be equal. No option makes them relative."""
    if not _within_its_tolerance(a, b, *tolerances):
        return False
    if a == b or not (_is_scalar(a) and _is_scalar(b)):
        return True
    if (a.has(sympy.Float) or b.has(sympy.Float)) and a.is_number and b.is_number:
        a = a.doit().evalf(30)
        b = b.doit().evalf(30)
        return bool(a == b or abs(a - b) <= abs(a) * 10.0 ** (1 - _DIGITS))
    difference = a - b
    rationals = {x: sympy.Rational(str(x)) for x in difference.atoms(sympy.Float)}
    exact = difference.xreplace(rationals).doit()
    try:
        return bool(exact.evalf(_DIGITS, strict=True) == 0)
    except sympy.PrecisionExhausted:
        return True


# A label comes back with every response to its problem.
@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    return list(math_verify.parse(f"\\boxed{{{text}}}", [_EXTRACTION], parsing_timeout=None))


def _verified(answer: Any, label: Any) -> bool:
    return bool(math_verify.verify(label, answer, float_rounding=_DIGITS, timeout_seconds=None))


def _entries(parsed: Any) -> list[Any]:
    """As they were written. math-verify reads `3, 1, 1` as a set, and `(1, 3)` as an interval."""
    if isinstance(parsed, sympy.Eq) and isinstance(parsed.rhs, sympy.Set | sympy.Tuple):
        return _entries(parsed.rhs)
    if isinstance(parsed, sympy.FiniteSet | sympy.Tuple):
        return list(getattr(parsed, "_unsorted_args", parsed.args))
    if isinstance(parsed, sympy.Interval):
        return [parsed.start, parsed.end]
    return [parsed]


def _equivalent(answer: str, label: str, in_order: bool) -> bool:
    ours, theirs = _parse(answer), _parse(label)
    if not _verified(ours, theirs):
        return False
    given, wanted = _entries(ours[0]), _entries(theirs[0])
    are_named = all(isinstance(entry, sympy.Eq) for entry in given + wanted)
    if in_order and len(wanted) > 1 and not are_named:
        return len(given) == len(wanted) and all(map(_verified, given, wanted))
    return True


def _answer(*question: Any) -> dict[str, bool]:
    """A request without a question only asks whether this fork is alive."""
    if not question:
        return {}
    return {"is_equal": _equivalent(*question)}


@contextlib.contextmanager
def _die_after(seconds: float) -> Iterator[None]:
    """With no handler, the signal ends the process even inside one long operation.

    The timer counts CPU time, so a busy machine changes no verdict.
    """
    signal.setitimer(signal.ITIMER_PROF, min(max(seconds, 1e-3), 1e6))
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def _prepare() -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    grader.sympy_numeric_eq = _numerically_equal
    # The first parse loads the grammar, which must not count against an answer's time.
    _equivalent(r"\frac{1}{\sqrt{4}}", "x+1", in_order=True)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))


def serve(parent: Connection) -> None:
    _prepare()
    reply(parent, {})
    serve_forks(parent, functools.partial(serve_requests, answer=_answer, watchdog=_die_after))


if __name__ == "__main__":
    # A user who is told that the worker did not start runs this file to see why.
    _prepare()
