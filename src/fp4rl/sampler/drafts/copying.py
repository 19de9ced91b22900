"""Drafts that are copied from a prompt, a response and its siblings."""

import torch
from torch import Tensor

from fp4rl.backends import ngrams
from fp4rl.models import Decoder

# On a GPU, room for the n-grams of about a million tokens.
_ENTRIES = {"cpu": 1 << 18, "cuda": 1 << 23}
_PRIOR_TRIALS = 8.0
_MOST_TRIALS = 2000.0
"""Beyond this, earlier trials fade, so that a kind's hit rate follows the text."""


def _prior_hit_rates() -> Tensor:
    """Roughly those of a reasoning model at temperature 1."""
    orders = torch.tensor(ngrams.ORDERS)[:, None]
    repeats = torch.arange(ngrams.MOST_REPEATS + 1)
    misses = 0.85 / (0.75 + 0.25 * orders) / (1 + 0.4 * repeats)
    return torch.cat([torch.zeros(1), 1 - misses.flatten()])


class CopyTable:
    """What followed each n-gram, and how often each kind of match has been right."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._table = torch.zeros(_ENTRIES[model.device.type], dtype=torch.int64, device=model.device)
        self.hit_rates = _prior_hit_rates().to(model.device)
        """By kind of match."""
        self._trials = torch.full_like(self.hit_rates, _PRIOR_TRIALS)

    def drafts(self, contexts: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Tokens and their kinds of match, [contexts, depth] each."""
        return self._model.backend.copy_drafts(self._table, contexts, depth)

    def guess(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """Only the next token of each context, and its kind of match."""
        tokens, kinds = self.drafts(contexts, 1)
        return tokens[:, 0], kinds[:, 0]

    def learn(self, contexts: Tensor, following: Tensor, is_sampled: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what it would have guessed before, and the kinds. Only sampled tokens count as trials."""
        guesses, kinds = self.guess(contexts)
        ngrams.insert(self._table, contexts, following)
        hits = (self.hit_rates * self._trials).index_add_(
            0, kinds, (is_sampled & (guesses == following)).float()
        )
        trials = self._trials.index_add_(0, kinds, is_sampled.float())
        torch.div(hits, trials, out=self.hit_rates)
        trials.clamp_(max=_MOST_TRIALS)
        return guesses, kinds
