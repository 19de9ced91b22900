"""The tokenizer under a PEFT adapter. Trainers save theirs beside it, often with a template of their own."""

import copy
from pathlib import Path
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.json_files import read_json

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def with_template(tokenizer: Tokenizer, template: Any) -> Tokenizer:
    """The token that ends that template's turns ends responses too."""
    inner = copy.copy(tokenizer.inner)
    inner.chat_template = template
    return Tokenizer(inner, tokenizer.generation_config, tokenizer.stop_ids)


def _stated(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _template_alone(folder: Path) -> Any:
    """Of a folder that has no vocabulary, and so cannot be loaded as a tokenizer."""
    path = folder / "chat_template.jinja"
    if not path.exists():
        stated = _stated(folder / "tokenizer_config.json").get("chat_template")
        return {entry["name"]: entry["template"] for entry in stated} if isinstance(stated, list) else stated
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it so.") from None


def tokenizer_of_adapter(adapter: Path, base: Tokenizer) -> Tokenizer:
    """The adapter's own vocabulary, template and generation settings, and the base's where it has none."""
    if any((adapter / name).exists() for name in _VOCABULARY_FILES):
        inner = Tokenizer.load(adapter).inner
        template = inner.chat_template
    else:
        inner = base.inner
        template = _template_alone(adapter)
    generation_config = base.generation_config | _stated(adapter / "generation_config.json")
    tokenizer = Tokenizer(inner, generation_config, base.stop_ids)
    return with_template(tokenizer, template or base.inner.chat_template)
