"""Names for sets of problems in results, which say nothing of the machine that they lay on."""

from collections.abc import Sequence
from pathlib import Path

from fp4rl.given import ROWS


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
