"""What identifies a set of problems in stored results: digests of its contents, and a short name."""

import hashlib
import itertools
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
        if index > 0:
            digest.update(b", ")
        digest.update(json.dumps((problem.key, problem.label)).encode())
    digest.update(b"]")
    return digest.hexdigest()


def column_fingerprints(problems: Sequence[Problem]) -> dict[str, str]:
    digests = defaultdict[str, Any](hashlib.sha256)
    for index, problem in enumerate(problems):
        for name, value in problem.columns.items():
            if value is not None:
                digests[name].update(json.dumps([index, value], sort_keys=True, default=repr).encode())
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def _short_name(source: str, depth: int) -> str:
    path = Path(source)
    if not path.is_absolute():
        return source.removeprefix(ROWS)
    below_root = path.parts[1:]
    # A pattern such as *.jsonl says nothing without its folder.
    in_pattern = itertools.dropwhile(lambda part: "*" not in part, below_root)
    return "/".join(below_root[-depth - len(list(in_pattern)) :])


def set_names(sources: Sequence[str]) -> dict[str, str]:
    """An absolute path is cut to its file's name, with as many folders as it takes to tell the sets apart."""
    deepest = max((len(Path(source).parts) for source in sources), default=0)
    for depth in range(1, deepest):
        names = {source: _short_name(source, depth) for source in sources}
        if len(set(names.values())) == len(names):
            return names
    return {source: source.removeprefix(ROWS) for source in sources}
