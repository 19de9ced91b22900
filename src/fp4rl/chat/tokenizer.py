"""Prompts to token ids and responses to text, as the model's own files define them."""

import functools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from fp4rl.chat import templates
from fp4rl.errors import UsageError
from fp4rl.json_files import read_json, write_json

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


def _ids(value: object) -> list[int]:
    return [token for token in (value if isinstance(value, list) else [value]) if type(token) is int]


def _keeps_spaces(inner: Any) -> bool:
    ids = inner("a b", add_special_tokens=False, verbose=False)["input_ids"]
    return " " in inner.decode(ids, clean_up_tokenization_spaces=False).strip()


def _load_inner(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # With mistral_common installed, a tekken.json would otherwise give a class that has no chat template.
    inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if _keeps_spaces(inner) or not (folder / "tokenizer.json").exists():
        return inner
    # Before 5.22, transformers rebuilds a byte-level tokenizer that is labelled as Llama's into SentencePiece's.
    as_stored = PreTrainedTokenizerFast.from_pretrained(folder)
    if not _keeps_spaces(as_stored):
        return inner
    warnings.warn(
        f"{type(inner).__name__} loses this model's spaces, so tokenizer.json is read as it is", stacklevel=3
    )
    return as_stored


def _for_transformers_4(stated: dict[str, Any]) -> dict[str, Any]:
    """Both versions read these spellings."""
    if stated.get("tokenizer_class") == "TokenizersBackend":
        stated["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stated.get("extra_special_tokens"), list):
        stated["additional_special_tokens"] = stated.pop("extra_special_tokens")
    return stated


class Tokenizer:
    def __init__(
        self, inner: Any, generation_config: Mapping[str, Any], stop_ids: Iterable[int] = ()
    ) -> None:
        """`inner` is a transformers tokenizer. Of `generation_config`, only the EOS ids take effect."""
        self.inner = inner
        self.generation_config = dict(generation_config)
        stops = [*_ids(inner.eos_token_id), *_ids(generation_config.get("eos_token_id")), *stop_ids]
        self.stop_ids = tuple(dict.fromkeys([*stops, *_ids(templates.end_of_turn(inner))]))
        """Every id that ends a response; the tokenizer's own comes first."""
        self.now: datetime | None = None
        """The time that the chat template is told, if not the present."""

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UsageError(f"{folder} holds no tokenizer. Copy the model's tokenizer files into it.")
        template = folder / "chat_template.jinja"
        if template.is_file() and not template.read_bytes().strip(b"\0 \r\n"):
            raise UsageError(
                f"{template} is empty. Restore it, or delete it if the model has no chat template."
            )
        try:
            inner = _load_inner(folder)
        except Exception as error:  # transformers and tokenizers raise many unrelated types.
            raise UsageError(f"the tokenizer in {folder} cannot be loaded: {error}") from None
        generation = folder / "generation_config.json"
        # An adapter's folder has no config.json.
        config = folder / "config.json"
        whole = read_json(config) if config.exists() else {}
        parts = [part for part in (whole, whole.get("text_config")) if isinstance(part, Mapping)]
        stated = [token for part in parts for token in _ids(part.get("eos_token_id"))]
        return cls(inner, read_json(generation) if generation.exists() else {}, stated)

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)
        config = folder / "tokenizer_config.json"
        write_json(config, _for_transformers_4(read_json(config)))
        generation_config = self.generation_config | {"eos_token_id": list(self.stop_ids)}
        write_json(folder / "generation_config.json", generation_config)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    @functools.cached_property
    def turn_tokens(self) -> tuple[str, ...]:
        return templates.turn_tokens(self.inner)

    @functools.cached_property
    def special_names(self) -> re.Pattern[str]:
        """Finds the name of a special token."""
        names = [str(token) for token in self.inner.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")

    def encode_prompts(
        self,
        conversations: Sequence[Messages],
        chat_template: bool = True,
        options: Mapping[str, Any] | None = None,
        tools: Tools = (),
    ) -> list[tuple[int, ...]]:
        """Without a chat template, a prompt is its messages' texts joined by blank lines.

        A last turn of the assistant's is left open, for the response to continue. `tools` are JSON schemas for a
        template that reads them; `ChatFormat` serves the others too.
        """
        if not conversations:
            return []
        if chat_template and self.has_chat_template:
            # The template writes BOS itself if the model wants one.
            return self.encode(self.render(conversations, options or {}, tools))
        if options:
            raise UsageError(
                f"template_options is {dict(options)}, but no chat template is in use. Remove it."
            )
        texts = ["\n\n".join(message["content"] for message in messages) for messages in conversations]
        bos = self.inner.bos_token_id
        wants_bos = bos is not None and self.inner("a")["input_ids"][0] == bos
        return [(bos, *ids) if wants_bos and ids[:1] != (bos,) else ids for ids in self.encode(texts)]

    def reads_option(self, name: str) -> bool:
        return name in str(self.inner.chat_template)

    def render(
        self,
        conversations: Sequence[Messages],
        options: Mapping[str, Any],
        tools: Tools = (),
        is_finished: bool = False,
    ) -> list[str]:
        """The prompts as the chat template writes them. A finished conversation asks for no response."""
        for name in options:
            if not self.reads_option(name):
                raise UsageError(
                    f"template_options sets {name!r}, but the model's chat template never reads it."
                )
        try:
            if tools:
                options = {**options, "tools": list(tools)}
            template = self.inner.get_chat_template(tools=list(tools) or None)
            if self.now is not None:
                template = templates.at_time(template, self.now)
            return [self._render(messages, template, options, is_finished) for messages in conversations]
        except Exception as error:  # A template may raise anything.
            raise UsageError(f"the model's chat template refuses these prompts: {error}") from None

    def _render(
        self, messages: Messages, template: str, options: Mapping[str, Any], is_finished: bool
    ) -> str:
        is_open = len(messages) > 1 and messages[-1]["role"] == "assistant"
        ending = {"add_generation_prompt": not is_open, "continue_final_message": is_open}
        if is_finished:
            ending = {}
        chat = [dict(message) for message in messages]
        return str(
            self.inner.apply_chat_template(chat, chat_template=template, tokenize=False, **ending, **options)
        )

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[tuple[int, ...]]:
        """Ids without any added special token. Without `special_tokens`, their names in the texts stay text."""
        as_text = {} if special_tokens else {"split_special_tokens": True}
        encoded = self.inner(
            list(texts), add_special_tokens=False, verbose=False, return_attention_mask=False, **as_text
        )
        return [tuple(ids) for ids in encoded["input_ids"]]

    def response_texts(self, responses: Sequence[Sequence[int]]) -> list[str]:
        """Everything that was sampled, special tokens too, except a closing stop token."""
        return self.decode([self._without_stop(ids) for ids in responses], special_tokens=True)

    def decode(self, sequences: Sequence[Sequence[int]], special_tokens: bool = False) -> list[str]:
        if not special_tokens:
            sequences = [self._without_stop(ids) for ids in sequences]
        options = {"skip_special_tokens": not special_tokens, "clean_up_tokenization_spaces": False}
        return [self.inner.decode(list(ids), **options) for ids in sequences]

    def _without_stop(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[:-1] if len(ids) > 0 and ids[-1] in self.stop_ids else ids
