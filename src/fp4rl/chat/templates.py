"""What a chat template shows of itself when it is given a small conversation."""

import contextlib
import json
import re
from datetime import datetime
from typing import Any

_TOKEN_LIKE = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|\[/?INST\]")
_CLOCK_READING = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION = "7question7"
_REPLY = "7reply7"


def _exchange(inner: Any) -> str:
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _REPLY}]
    # A template may raise anything, which then shows with the first real prompt.
    with contextlib.suppress(Exception):
        return str(inner.apply_chat_template(turns, tokenize=False)) if inner.chat_template else ""
    return ""


def _added_tokens(inner: Any) -> dict[str, int]:
    """Some tokenizers also add spaces and digits."""
    return {
        text: token for text, token in inner.get_added_vocab().items() if re.fullmatch(r"[<\[]\S+[>\]]", text)
    }


def end_of_turn(inner: Any) -> int | None:
    """The special token that closes the assistant's turn."""
    after = _exchange(inner).partition(_REPLY)[2].lstrip()
    added = _added_tokens(inner)
    return added.get(max(filter(after.startswith, added), key=len, default=""))


def turn_tokens(inner: Any) -> tuple[str, ...]:
    """Those that set turns apart. A prompt may well ask for reasoning tags, so they are not among them."""
    text = _exchange(inner)
    found = {*_TOKEN_LIKE.findall(text), *(token for token in _added_tokens(inner) if token in text)}
    return tuple(sorted(token for token in found if "think" not in token.lower()))


def at_time(template: str, now: datetime) -> str:
    """With each reading of the clock written out, since transformers does not let its function be replaced."""
    return _CLOCK_READING.sub(lambda call: json.dumps(now.strftime(call[2])), template)
