"""From a prompt's cell to the turns of a conversation."""

from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import checked_text, unpacked
from fp4rl.tasks.data.files import WrittenNumber
from fp4rl.tasks.grading.labels import written_list

Turns = list[dict[str, str]]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_TOOL_KEYS = ("tool_calls", "function_call", "tools", "functions")
_TOOL_ROLES = ("function_call", "observation", "tool_call")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "video")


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
    role, content = (
        turn.get(key) for key in (("role", "content") if turn.get("role") else ("from", "value"))
    )
    if unread := next(
        (key for key in (*_TOOL_KEYS, *_MEDIA_KEYS) if turn.get(key)), role in _TOOL_ROLES and role
    ):
        raise UsageError(f"a turn of its prompt holds {unread}, but only text is supported")
    parts = [_part_text(part) for part in (content if isinstance(content, list) else [content])]
    if not isinstance(role, str) or None in parts:
        return None
    return {
        "role": _SHAREGPT_ROLES.get(role.lower(), role),
        "content": checked_text("".join(filter(None, parts))),
    }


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
    """With paragraphs added to the last turn that is not the assistant's."""
    place = max((index for index, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)
    content = "\n\n".join(filter(None, [before, turns[place]["content"], after]))
    return [*turns[:place], turns[place] | {"content": content}, *turns[place + 1 :]]
