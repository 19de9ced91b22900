"""Refuses an overlong prompt without tokenizing the whole of it, which takes some 200 bytes for each character."""

import copy
from collections.abc import Sequence

from fp4rl.chat import Tokenizer
from fp4rl.errors import Fp4rlError

_PIECE_CHARACTERS = 16384
# Far more than cutting a text in two adds to its tokens.
_TOKENS_PER_CUT = 64


class OverlongPromptError(Fp4rlError):
    """Not a UsageError, which callers take for a fault of the template."""


class BoundedTokenizer(Tokenizer):
    """The check is here because only what a template has written shows a prompt's length. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, most_tokens: int) -> None:
        super().__init__(tokenizer.inner, tokenizer.generation_config, tokenizer.stop_ids)
        self._most_tokens = most_tokens
        # transformers switches a tokenizer's state to keep special tokens as text, which would reach other threads.
        self._for_plain_text = Tokenizer(copy.deepcopy(tokenizer.inner), {})
        self._for_plain_text.encode(["a"], special_tokens=False)

    def encode(self, texts: Sequence[str], special_tokens: bool = True) -> list[tuple[int, ...]]:
        for text in texts:
            if len(text) > _PIECE_CHARACTERS:
                self._require_room(text)
        if not special_tokens:
            return self._for_plain_text.encode(texts, special_tokens=False)
        return super().encode(texts)

    def _require_room(self, text: str) -> None:
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            (ids,) = super().encode([text[start : start + _PIECE_CHARACTERS]])
            least += len(ids) - _TOKENS_PER_CUT
            if least > self._most_tokens:
                raise OverlongPromptError(f"has more tokens than the model's {self._most_tokens} positions")
