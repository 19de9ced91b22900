"""The process that runs math-verify. It answers each JSON line [answer, label] with true or false."""

import contextlib
import functools
import json
import logging
import resource
import signal
import sys
from typing import Any

_MEMORY_BYTES = 4 << 30
_ORPHAN_SECONDS = 120
# math-verify rounds floats to 6 places by default, which makes 2e-7 equal 1e-7.
_DECIMAL_PLACES = 12


# A label comes back with every response to its problem.
@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    parsed = parse(
        f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None
    )
    return list(parsed)


def _equivalent(answer: str, label: str) -> bool:
    from math_verify import verify

    return bool(verify(_parse(label), _parse(answer), float_rounding=_DECIMAL_PLACES, timeout_seconds=None))


def main() -> None:
    logging.disable(logging.CRITICAL)
    replies, sys.stdout = sys.stdout, sys.stderr
    # The first parse loads the grammar, which must not count against an answer's time.
    _equivalent(r"\frac{1}{\sqrt{4}}", "x")
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # Ends a runaway computation even if the parent that would have killed it has died.
        signal.alarm(_ORPHAN_SECONDS)
        same = _equivalent(*json.loads(line))
        signal.alarm(0)
        print(json.dumps(same), file=replies, flush=True)


if __name__ == "__main__":
    main()
