"""The process that loads math-verify, and forks a worker for each socket that it is sent.

A worker answers each JSON line [answer, label, seconds] with 1 or 0, and dies if that takes longer.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import resource
import signal
import socket
from typing import Any

import math_verify
import sympy
from math_verify import grader

_MEMORY_BYTES = 4 << 30
_DIGITS = 12
_DEFAULT = math_verify.LatexExtractionConfig()
# Its list of units holds t, m, s and other variables, so units are split off before it sees an answer.
_EXTRACTION = math_verify.LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=dataclasses.replace(_DEFAULT.normalization_config, units=False),
)
_within_its_tolerance = grader.sympy_numeric_eq


def _numerically_equal(a: Any, b: Any, *tolerances: int) -> bool:
    """math-verify's tolerances are absolute, so all tiny values would be equal. No option makes them relative."""
    if not _within_its_tolerance(a, b, *tolerances):
        return False
    if a == b or not all(
        isinstance(x, sympy.Expr) and not x.is_Matrix and not x.has(sympy.UnevaluatedExpr) for x in (a, b)
    ):
        return True
    if (a.has(sympy.Float) or b.has(sympy.Float)) and a.is_number and b.is_number:
        a, b = a.doit().evalf(30), b.doit().evalf(30)
        return bool(a == b or abs(a - b) <= abs(a) * 10.0 ** (1 - _DIGITS))
    exact = (a - b).xreplace({x: sympy.Rational(str(x)) for x in (a - b).atoms(sympy.Float)}).doit()
    try:
        return bool(exact.evalf(_DIGITS, strict=True) == 0)
    except sympy.PrecisionExhausted:
        return True


# A label comes back with every response to its problem.
@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    return list(math_verify.parse(f"\\boxed{{{text}}}", [_EXTRACTION], parsing_timeout=None))


def _equivalent(answer: str, label: str) -> bool:
    return bool(
        math_verify.verify(_parse(label), _parse(answer), float_rounding=_DIGITS, timeout_seconds=None)
    )


def _serve(client: socket.socket) -> None:
    for line in client.makefile("rb"):
        same = True
        if question := json.loads(line):
            # With no handler, the signal ends the process even inside one long operation.
            signal.setitimer(signal.ITIMER_REAL, min(max(question[2], 1e-3), 1e6))
            same = _equivalent(*question[:2])
            signal.setitimer(signal.ITIMER_REAL, 0)
        client.sendall(b"%d" % same)


def main() -> None:
    logging.disable(logging.CRITICAL)
    # A cluster signals all of a job's processes, and a worker's death would pass for a time-out.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    grader.sympy_numeric_eq = _numerically_equal
    # The first parse loads the grammar, which must not count against an answer's time.
    _equivalent(r"\frac{1}{\sqrt{4}}", "x+1")
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    control = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            if not os.fork():
                control.close()
                return _serve(client)
    return None


if __name__ == "__main__":
    main()
