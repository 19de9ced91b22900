"""What --data names. Each argument is one source: a file, a folder, a pattern, or a set from elsewhere."""

import glob
from collections.abc import Sequence
from pathlib import Path

from fp4rl.arguments import ROWS
from fp4rl.errors import require
from fp4rl.tasks.data.arithmetic import is_arithmetic
from fp4rl.tasks.data.files import is_hub_name
from fp4rl.tasks.data.gym import is_gym
from fp4rl.tasks.data.shards import is_pattern, is_sharded, matches, require_distinct_files

DataSources = str | Sequence[str]


def source_list(data: DataSources | None) -> tuple[str, ...]:
    if not data:
        return ()
    return (data,) if isinstance(data, str) else tuple(data)


def listed(data: DataSources) -> str:
    """For a message."""
    return ", ".join(source_list(data))


def is_local(source: str) -> bool:
    return not (source.startswith(ROWS) or is_arithmetic(source) or is_gym(source) or is_hub_name(source))


def files_of(source: str) -> list[Path]:
    """Those that exist. They are not checked."""
    if not is_local(source):
        return []
    paths = matches(source) if is_sharded(source) else [Path(source).expanduser()]
    return [path for path in paths if path.is_file()]


def require_distinct_sources(sources: Sequence[str]) -> None:
    require_distinct_files([(source, path) for source in sources for path in files_of(source)])
    require(len(set(sources)) == len(sources), "data", listed(sources), "name each source once")


def absolute_source(source: str) -> str:
    """So that it holds from any folder."""
    if not is_local(source):
        return source
    path = Path(source).expanduser()
    if is_pattern(source):
        return str(glob.escape(str(Path.cwd())) / path)
    return str(path.resolve()) if path.exists() else source


def absolute_data(data: DataSources | None) -> DataSources | None:
    if data is None:
        return None
    return absolute_source(data) if isinstance(data, str) else tuple(map(absolute_source, data))
