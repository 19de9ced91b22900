"""What identifies a set of problems in stored results: digests of its contents, and a short name."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fp4rl.arguments import ROWS
from fp4rl.tasks import Problem


def data_fingerprint(problems: Sequence[Problem]) -> str:
    """That of one JSON list of all prompts and labels, which is never held whole."""
    digest = hashlib.sha256(b"[")
    for index, problem in enumerate(problems):
        digest.update((", " * bool(index) + json.dumps((problem.key, problem.label))).encode())
    digest.update(b"]")
    return digest.hexdigest()


def column_fingerprints(problems: Sequence[Problem]) -> dict[str, str]:
    digests = defaultdict[str, Any](hashlib.sha256)
    for index, problem in enumerate(problems):
        for name, value in problem.columns.items():
            if value is not None:
                digests[name].update(json.dumps([index, value], sort_keys=True, default=repr).encode())
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def set_names(sources: Sequence[str]) -> dict[str, str]:
    """An absolute path is cut to its file's name, with as many folders as it takes to tell the sets apart."""
    for depth in range(1, max((len(Path(source).parts) for source in sources), default=0)):
        names = {
            s: "/".join(Path(s).parts[1:][-depth:]) if Path(s).is_absolute() else s.removeprefix(ROWS)
            for s in sources
        }
        if len(set(names.values())) == len(names):
            return names
    return {source: source.removeprefix(ROWS) for source in sources}
