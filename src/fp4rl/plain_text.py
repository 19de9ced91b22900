"""Showing text from a model, a file or a user, without its control codes taking effect."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Control codes, changes of writing direction and lone surrogates become their escapes."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
