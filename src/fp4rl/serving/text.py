"""Tokens to text as they arrive. It goes a token at a time, so the text does not depend on how they were grouped."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

from fp4rl.chat import Tokenizer

FinishReason = Literal["stop", "length"]

_INCOMPLETE = "\ufffd"
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Detokenizer:
    """Decodes ids quickly, and spells single tokens. All of a model's streams share one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self._inner = tokenizer.inner
        # The wrapper takes six times as long as the decoding that it wraps.
        self.decode: Callable[..., str] = getattr(self._inner, "backend_tokenizer", self._inner).decode
        self.lead_in = tokenizer.encode(["a"])[0]
        """Stands for earlier text, since some decoders drop the space that a text starts with."""
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.spelling = functools.cache(self._spelling)

    def _spelling(self, token: int) -> tuple[str, bytes]:
        """One token's name and bytes. Part of a character is named as OpenAI names it."""
        before = self.decode(list(self.lead_in), skip_special_tokens=False)
        after = self.decode([*self.lead_in, token], skip_special_tokens=False)
        text = after[len(before) :]
        if _INCOMPLETE not in text:
            return text, text.encode()
        piece = self._inner.convert_ids_to_tokens(token)
        if single := _BYTE_TOKEN.fullmatch(piece):
            raw = bytes.fromhex(single[1])
        elif all(letter in self._byte_of for letter in piece):
            raw = bytes(self._byte_of[letter] for letter in piece)
        else:
            return text, text.encode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


class TextRules(NamedTuple):
    stop_ids: Collection[int] = ()
    """They end the text."""
    stop_texts: Sequence[str] = ()
    keeps_stop_text: bool = False
    skips_special_tokens: bool = False
    continues_text: bool = False
    """Whether the text goes on from its prompt's, rather than opening a turn."""
    shown_stop_ids: Collection[int] = ()
    """Those of the stop ids that are part of the text."""


class TextStream:
    """tokenizers' DecodeStream cannot serve: it loses an unfinished last character, and can raise on stray bytes."""

    def __init__(self, detokenizer: Detokenizer, rules: TextRules) -> None:
        self._decode = functools.partial(detokenizer.decode, skip_special_tokens=rules.skips_special_tokens)
        self._rules = rules
        self._window = list(detokenizer.lead_in) if rules.continues_text else []
        """Some tokens whose text is out, as context, and those that came after them."""
        self._start_context()
        self._reach = max(map(len, rules.stop_texts), default=1) - 1
        self._unsent = ""
        self._length = 0
        self.offsets: list[int] = []
        """Where the text of each token that counts begins. Those after a stop do not count."""
        self.finish_reason: FinishReason | None = None

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        """The text that has become certain: whole characters, and nothing that may yet prove a stop text."""
        for token in tokens:
            if self.finish_reason:
                break
            self.offsets.append(self._length)
            is_stop = token in self._rules.stop_ids
            if not is_stop or token in self._rules.shown_stop_ids:
                self._append(self._whole_characters(token))
            if is_stop and not self.finish_reason:
                self._close("stop")
        if is_last and not self.finish_reason:
            self._close("length")
        held_back = 0 if self.finish_reason else self._reach
        certain = max(len(self._unsent) - held_back, 0)
        text = self._unsent[:certain]
        self._unsent = self._unsent[certain:]
        return text

    def _start_context(self) -> None:
        """Notes that the text of the whole window is out."""
        self._context = len(self._window)
        self._read = len(self._decode(self._window))

    def _whole_characters(self, token: int) -> str:
        self._window.append(token)
        decoded = self._decode(self._window)
        text = decoded.rstrip(_INCOMPLETE)[self._read :]
        self._read += len(text)
        if text and not decoded.endswith(_INCOMPLETE):
            del self._window[: self._context]
            self._start_context()
        return text

    def _append(self, text: str) -> None:
        start = max(len(self._unsent) - self._reach, 0)
        self._unsent += text
        self._length += len(text)
        found = [(at, stop) for stop in self._rules.stop_texts if (at := self._unsent.find(stop, start)) >= 0]
        if found:
            at, stop = min(found)
            end = at + len(stop) if self._rules.keeps_stop_text else at
            self._unsent = self._unsent[:end]
            self.finish_reason = "stop"

    def _close(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        # A character that was never completed.
        self._append(self._decode(self._window)[self._read :])
