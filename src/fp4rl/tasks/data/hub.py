"""Rows of a data set on the Hugging Face hub, named hub:OWNER/NAME[:CONFIG][@SPLIT]."""

import re
from collections.abc import Iterator
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.tasks.data.files import Row

_NAME = re.compile(r"(?:hub:)?(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.-]+))?")


def is_hub_name(source: str) -> bool:
    """Without `hub:`, only what cannot be a mistyped path: no file's suffix, and no such folder here."""
    if source.startswith("hub:"):
        return True
    found = _NAME.fullmatch(source)
    return bool(found and not re.search(r"\.[A-Za-z]+$", found[1]) and not Path(source).parent.exists())


def hub_rows(source: str) -> Iterator[Row]:
    if not (found := _NAME.fullmatch(source)):
        raise UsageError(f"data is {source!r}, but must have the form hub:OWNER/NAME[:CONFIG][@SPLIT].")
    repository, config, split = found.groups()
    try:
        import datasets
    except ImportError:
        raise UsageError(
            f"data is {source!r}, which is no file here. To read it from the hub: pip install 'fp4rl[datasets]'."
        ) from None
    try:
        splits = datasets.load_dataset(repository, config)
    except Exception as error:  # The hub's client raises many unrelated types.
        reason = " ".join((str(error) or type(error).__name__).split())
        raise UsageError(
            f"data is {source!r}, but that is no file and the hub did not serve it: {reason}"
        ) from None
    if split not in splits and (split or len(splits) > 1):
        raise UsageError(f"data is {source!r}, but must end in one of its splits: @{', @'.join(splits)}.")
    return enumerate(splits[split or next(iter(splits))], 1)
