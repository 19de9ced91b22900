"""Ending a response at a text rather than at a token."""

from collections.abc import Sequence

from fp4rl.chat import Tokenizer


class StopTexts:
    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        self.texts = tuple(texts)
        self.tokenizer = tokenizer
        # A token holds a byte at least. One more keeps a leading space, which a decoder may drop.
        self._reach = max(len(text.encode()) for text in texts) + 1

    def _are_in(self, ids: Sequence[int]) -> bool:
        decoded = self.tokenizer.decode([ids], special_tokens=True)[0]
        return any(text in decoded for text in self.texts)

    def completed_by(self, earlier: Sequence[int], new: Sequence[int]) -> int | None:
        """How many of the new tokens it takes to complete a text. The `earlier` ones hold none."""
        context = list(earlier[-self._reach :])
        if not self._are_in([*context, *new]):
            return None
        return next(count for count in range(1, len(new) + 1) if self._are_in([*context, *new[:count]]))


def stop_texts(texts: Sequence[str], tokenizer: Tokenizer) -> StopTexts | None:
    return StopTexts(texts, tokenizer) if texts else None
