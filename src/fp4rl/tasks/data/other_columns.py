"""The columns beside a prompt that belong to its problem: a system turn, a story, and options to choose from."""

import re
import string
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.data.cells import checked_text, lookup, unpacked
from fp4rl.tasks.data.turns import Turns, with_user_text
from fp4rl.tasks.grading.labels import written_list

_SYSTEM, _STORY, _OPTIONS = (
    ("system", "system_prompt"),
    ("body", "context", "passage"),
    ("options", "choices"),
)
_UNSUPPORTED = ("image", "images", "video", "videos", "audio", "audios", "tools", "functions")
_OWN_LETTER = re.compile(r"\(?([A-Za-z]) ?[).:]\s*")
_WITHOUT_THEM = "To read the prompt and the label alone, add --no-other-columns"


def _listed(value: Any) -> Any:
    value = unpacked(value)
    return (written_list(value) or value) if isinstance(value, str) else value


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float)


def _lettered(value: Any) -> dict[str, str] | None:
    """Each option's text by its letter, for the layouts that published sets use."""
    pairs: Any = None
    if isinstance(value, dict):
        has_columns = isinstance(value.get("text"), list) and isinstance(value.get("label"), list)
        pairs = zip(value["label"], value["text"], strict=False) if has_columns else value.items()
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        pairs = ((entry.get("label"), entry.get("text")) for entry in value)
    elif isinstance(value, list) and len(value) <= len(string.ascii_uppercase):
        marks = [_OWN_LETTER.match(entry) if isinstance(entry, str) else None for entry in value]
        has_letters = string.ascii_uppercase.startswith("".join(m[1].upper() if m else "?" for m in marks))
        texts = [
            entry[m.end() :] if has_letters and m else entry for entry, m in zip(value, marks, strict=True)
        ]
        pairs = zip(string.ascii_uppercase, texts, strict=False)
    # Parquet fills the options that a row lacks with nulls.
    filled = [(letter, text) for letter, text in pairs or () if text is not None]
    if not filled or not all(_is_scalar(part) for pair in filled for part in pair):
        return None
    return {str(letter): checked_text(str(text).strip()) for letter, text in filled}


def _lists_options(text: str, options: dict[str, str]) -> bool:
    """Their texts alone could be there by chance, as numbers often are."""
    return all(
        re.search(rf"(?i)(?<!\w){re.escape(letter)} ?[).:\]}}][^\w]{{0,8}}{re.escape(option)}", text)
        for letter, option in options.items()
    )


def joined(row: dict[str, Any], turns: Turns, own: str) -> tuple[Turns, dict[str, str], list[str]]:
    """The whole problem, its options by letter, and the columns that it shows. `own` is the prompt's column."""
    found = lookup(row, (*_UNSUPPORTED, *_SYSTEM, *_STORY, *_OPTIONS))
    options, shown = dict[str, str](), list[str]()
    if not found:
        return turns, options, shown
    columns = {name: value for name, value in found if name != own and value not in ("[]", "null", {})}
    for name, _ in lookup(columns, _UNSUPPORTED):
        raise UsageError(f"it has the column {name}, but only text prompts are supported. {_WITHOUT_THEM}")
    for name, value in lookup(columns, _SYSTEM):
        if isinstance(value, str) and all(turn["role"] != "system" for turn in turns):
            turns = [{"role": "system", "content": checked_text(value)}, *turns]
        shown += [name] * any(turn["content"] == value for turn in turns)
    text = "\n".join(turn["content"] for turn in turns)
    for name, value in lookup(columns, _STORY)[::-1]:
        parts = value if isinstance(value, list) else [value]
        if all(isinstance(part, str) for part in parts):
            missing = [checked_text(part.strip()) for part in parts if part.strip() not in text]
            turns, shown = with_user_text(turns, before="\n\n".join(missing)), [*shown, name]
    for name, value in lookup(columns, _OPTIONS)[:1]:
        options = _lettered(_listed(value)) or {}
        if not options and not isinstance(value, str):
            raise UsageError(f"its {name} are {value!r:.60}, but must be a list of texts. {_WITHOUT_THEM}")
        written = "\n".join(f"{letter}. {option}" for letter, option in options.items()) or value.strip()
        if written not in text and not (options and _lists_options(text, options)):
            turns = with_user_text(turns, after=checked_text(written))
        shown.append(name)
    return turns, options, shown


def other_right_answers(label: str, options: dict[str, str]) -> tuple[str, ...]:
    """An option's letter for its text."""
    return tuple(letter for letter, text in options.items() if text == label and label not in options)


def refuse_option_numbers(label: str, options: dict[str, str]) -> None:
    is_place = re.fullmatch(r"\d{1,2}", label) and int(label) <= len(options)
    if options and is_place and label not in (*options, *options.values()):
        raise UsageError(
            f"its label {label} is none of its options, and may count them from 0 or from 1. Write the option's letter"
        )
