"""What a label may be besides one answer: a list of accepted ones, or a placeholder."""

import ast
import contextlib
import json
import re

_PLACEHOLDER = re.compile(
    r"NA|<NA>|[-–—?]+|(?i:proof|not[ _]?found|n/a|nan|null|tbd|todo|err:\d+"
    r"|#(?:div/0!|n/a|name\?|null!|num!|ref!|value!|spill!|calc!|error!))"
)


def written_list(text: str) -> list[object] | None:
    """A list in JSON, or as Python prints it into a table's cell."""
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return list(json.loads(text))
        # NumPy prints no commas, and Python would read its entries as one.
        if not re.search(r"""['"]\s+['"]|\\[^\\'n]""", text.replace("\\\\", "")):
            with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return list(ast.literal_eval(text))
    return None


def accepted_answers(label: str) -> list[str]:
    """Any entry of a list of strings is right, and so is the list itself. `[1,4]` is an interval."""
    entries = written_list(label.strip()) or []
    texts = [entry for entry in entries if isinstance(entry, str)]
    return [*filter(str.strip, texts), label] if texts and len(texts) == len(entries) else [label]


def is_placeholder(label: str) -> bool:
    """What data sets and spreadsheets hold where there is no answer."""
    return bool(_PLACEHOLDER.fullmatch(label))
