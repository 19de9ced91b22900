"""Which models a prepared or exported one was made from. Their adapters suit it too."""

from pathlib import Path

from fp4rl.json_files import read_json, write_json
from fp4rl.models.files.identity import deciding_files, digest_of

LINEAGE_FILE = "fp4rl_lineage.json"
_VERSION = 1


def ancestors(folder: Path) -> list[str]:
    """Their digests, the nearest first. A model whose files have changed since it was made has none."""
    path = folder / LINEAGE_FILE
    record = read_json(path) if path.exists() else {}
    made_from = record.get("made_from")
    if record.get("format_version") != _VERSION or not isinstance(made_from, list):
        return []
    return made_from if record.get("digest") == digest_of(deciding_files(folder)) else []


def write_lineage(folder: Path, source: Path) -> None:
    """Call it once the model in `folder` is whole."""
    own, theirs = (digest_of(deciding_files(model)) for model in (folder, source))
    record = {"format_version": _VERSION, "digest": own, "made_from": [theirs, *ancestors(source)]}
    write_json(folder / LINEAGE_FILE, record)
