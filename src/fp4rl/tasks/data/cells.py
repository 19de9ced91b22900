"""Finding a row's cells by their columns' names, and reading what they hold: text, JSON or a prompt's turns."""

import functools
import json
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.grading.answers import written_list

Turns = list[dict[str, Any]]

MOST_ROW_BYTES = 16 << 20

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_TOOL_KEYS = ("tool_calls", "function_call", "tools", "functions")
_TOOL_ROLES = ("function_call", "observation", "tool_call")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video")


class WrittenNumber(float):
    """A JSON number that remembers its digits, so that a label never goes through a float."""

    digits: str

    @classmethod
    def of(cls, digits: str) -> "WrittenNumber":
        number = cls(digits)
        number.digits = digits
        return number

    def __str__(self) -> str:
        return self.digits


def folded(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


@functools.lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """For each name that a row with these keys may hold: its key, and what is left of a dotted name."""
    found = []
    for name in names:
        head, _, rest = name.partition(".")
        for wanted, left in dict.fromkeys([(name, ""), (head, rest)]):
            found += [(key, left) for key in keys if folded(key) == folded(wanted)]
    return found


def present(row: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """The row's own spellings of the named columns, filled or not."""
    return [key for key, _ in _spellings(tuple(row), names)]


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == []


def lookup(row: Any, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """The named columns that hold anything. Ignores letter case, and follows dots into nested columns."""
    if not isinstance(row, dict):
        return []
    found = []
    for key, rest in _spellings(tuple(row), names):
        value = row[key]
        if rest:
            found += [(f"{key}.{inner}", held) for inner, held in lookup(unpacked(value), (rest,))]
        elif not _is_blank(value):
            found.append((key, value))
    return found


def unpacked(value: Any) -> Any:
    """A table holds a conversation or a nested column as JSON text."""
    if isinstance(value, str) and value.startswith(('[{"', '{"')):
        try:
            return json.loads(value, parse_float=WrittenNumber.of)
        except (ValueError, RecursionError):
            pass
    return value


def checked_text(text: str) -> str:
    if len(text) > MOST_ROW_BYTES:
        raise UsageError(f"it is over the limit of {MOST_ROW_BYTES >> 20} MiB a row")
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            "it holds half of a surrogate pair, which is not text. Fix or remove the row"
        ) from None
    return text


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    kind = part.get("type") or next((key for key in _MEDIA_KEYS if part.get(key)), "text")
    if kind not in ("text", "input_text", "output_text"):
        raise UsageError(f"its prompt holds a part of type {kind!r:.40}, but only text is supported")
    return part["text"] if isinstance(part.get("text"), str) else None


def _turn(turn: Any) -> dict[str, str] | None:
    if not isinstance(turn, dict):
        return None
    if turn.get("role"):
        role, content = turn["role"], turn.get("content")
    else:
        role, content = turn.get("from"), turn.get("value")
    unsupported = [key for key in (*_TOOL_KEYS, *_MEDIA_KEYS) if turn.get(key)]
    if role in _TOOL_ROLES:
        unsupported.append(role)
    if unsupported:
        raise UsageError(f"a turn of its prompt holds {unsupported[0]}, but only text is supported")
    parts = content if isinstance(content, list) else [content]
    texts = [_part_text(part) for part in parts]
    if not isinstance(role, str) or None in texts:
        return None
    text = "".join(filter(None, texts))
    return {"role": _SHAREGPT_ROLES.get(role.lower(), role), "content": checked_text(text)}


def read_turns(prompt: Any) -> tuple[Turns, bool]:
    """The turns, and whether the data gave them as such."""
    listed = unpacked(prompt)
    if isinstance(listed, str) and listed.startswith("[{'"):
        listed = written_list(listed) or listed
    if isinstance(listed, list):
        turns = [turn for turn in map(_turn, listed) if turn]
        if len(turns) == len(listed):
            return turns, True
    if isinstance(prompt, bool) or not isinstance(prompt, str | int | WrittenNumber):
        raise UsageError(
            f"its prompt is {prompt!r:.60}, but must be text, or a list of turns with a role and content"
        )
    return [{"role": "user", "content": checked_text(str(prompt))}], False


def with_user_text(turns: Turns, before: str = "", after: str = "") -> Turns:
    """With paragraphs added to the last turn that is neither the assistant's nor the result of its call."""
    passed = ("assistant", "tool") if any("tool_calls" in turn for turn in turns) else ("assistant",)
    place = max((index for index, turn in enumerate(turns) if turn["role"] not in passed), default=0)
    content = "\n\n".join(filter(None, [before, turns[place]["content"], after]))
    return [*turns[:place], turns[place] | {"content": content}, *turns[place + 1 :]]
