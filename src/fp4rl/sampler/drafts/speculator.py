"""Makes a sampler's drafts, and learns from the tokens that it keeps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp4rl.backends import PagedCache, ngrams
from fp4rl.backends.layout import to_device
from fp4rl.backends.memory import free_bytes
from fp4rl.models import Decoder, Pass
from fp4rl.models.files.drafter import read_drafter
from fp4rl.sampler.burst import Burst
from fp4rl.sampler.drafts import prediction_head
from fp4rl.sampler.drafts.copying import CopyTable
from fp4rl.sampler.drafts.costs import PassCosts
from fp4rl.sampler.drafts.drafter import DEPTH, Drafter
from fp4rl.sampler.drafts.fitting import Fitter, oldest_kept_row
from fp4rl.sampler.drafts.planning import Planner
from fp4rl.sampler.drafts.prediction_head import PredictionHead
from fp4rl.sampler.drafts.texts import take_new_tokens
from fp4rl.sampler.sequence import NO_ROW, SequenceState
from fp4rl.sampler.settings import Speculate
from fp4rl.sampler.verifying import LONGEST_RUN

_LEARNING_PASSES = 8
"""Learning after so many passes gives drafts as good as after each."""
_MOST_LEARNING_PASSES = 128
"""While drafts do not pay, the wait doubles up to this, so that they cost little."""
_TOKENS_AT_ONCE = 1 << 14
_DRAFTER_NEEDS_BYTES = 8 << 30


def has_room_for_drafter(device: torch.device) -> bool:
    """A CPU never has the time, and on a full card the cache gains more from the memory."""
    return device.type == "cuda" and free_bytes(device) >= _DRAFTER_NEEDS_BYTES


def usable_drafts(asked: Speculate, model: Decoder) -> Speculate:
    """It is `off` where a row's result follows the other rows of its pass, since drafts would then change tokens."""
    keeps_rows_apart = model.backend.exact or model.backend.name != "reference"
    if not keeps_rows_apart or model.recipe.obstacle_to_exactness:
        return "off"
    return "copy" if asked == "auto" and not has_room_for_drafter(model.device) else asked


class Drafts(NamedTuple):
    """[sequences, LONGEST_RUN - 1] each."""

    tokens: Tensor
    chances: Tensor
    """That a token and all before it are right. From 0 to 1, and never rising along a row."""


class _Guess(NamedTuple):
    """Of one more token for each sequence."""

    tokens: Tensor
    chances: Tensor
    contexts: Tensor
    """With those tokens."""


class Speculator:
    """drafts(), advance() and note_rows() touch only fixed buffers, so that a CUDA graph can replay them."""

    def __init__(
        self,
        model: Decoder,
        cache: PagedCache,
        width: int,
        with_drafter: bool,
        padded: Callable[[int], int],
        head: PredictionHead | None = None,
    ) -> None:
        """For up to `width` sequences. `padded` rounds a number of rows up to one that a pass can have.

        A model's own `head` takes the place of the drafter.
        """
        self._device = model.device
        self.copies = CopyTable(model)
        self.head = head
        self.drafter = Drafter(model) if with_drafter and head is None else None
        self._fitter = None if self.drafter is None else Fitter(self.drafter)
        if self.drafter is not None and model.drafter_file is not None:
            self.drafter.updates = read_drafter(model.drafter_file, self.drafter.state())
            self.drafter.choose_columns()
        self.planner = Planner(PassCosts(model, cache, self.drafter is not None, head is not None), padded)
        self._may_fit = True
        self._contexts = torch.zeros(width, 1 + ngrams.CONTEXT, dtype=torch.int64, device=model.device)
        self._last_serials = self._contexts.new_zeros(width)
        """Of the row that sampled each sequence's newest token."""
        self._next_serial = self._contexts.new_zeros(1)
        self._decoded_rows = 0
        self._unlearned: dict[SequenceState, None] = {}
        """The sequences that may have new tokens, in order."""
        self._passes_since_learning = _LEARNING_PASSES
        self._learning_passes = _LEARNING_PASSES
        """The present wait between two learnings."""
        self._chances = torch.zeros(width, LONGEST_RUN - 1, device=model.device)
        """Of the latest drafts."""

    # Within a pass

    def _fitted_guesses(self, contexts: Tensor) -> Iterator[_Guess]:
        drafter = self.drafter
        assert drafter is not None and self._fitter is not None
        state = drafter.start(drafter.weights, self._fitter.features(self._last_serials[: len(contexts)]))
        for _ in range(DEPTH):
            guesses, kinds = self.copies.guess(contexts)
            prediction = drafter.predict(
                drafter.weights, state, contexts[:, -1], guesses, kinds, self.copies.hit_rates
            )
            token, chance = drafter.likeliest(prediction, guesses)
            state = prediction.state
            contexts = ngrams.appended(contexts, token)
            yield _Guess(token, chance, contexts)

    def _head_guesses(self, contexts: Tensor, ahead: Callable[[int], Pass] | None) -> Iterator[_Guess]:
        """Each is the head's or the copy table's, whichever is surer."""
        assert self.head is not None
        states = self.head.states(self._last_serials[: len(contexts)])
        for depth in range(prediction_head.DEPTH):
            if depth and ahead is not None:
                states = self.head(states, contexts[:, -1], ahead(depth - 1))
            # A forecast has no place in the cache, so the first guess's chance stands for all.
            if not depth or ahead is not None:
                predicted, chance = self.head.likeliest(states)
            guesses, kinds = self.copies.guess(contexts)
            hit_rates = self.copies.hit_rates[kinds]
            token = torch.where(chance > hit_rates, predicted, guesses)
            contexts = ngrams.appended(contexts, token)
            yield _Guess(token, torch.maximum(chance, hit_rates), contexts)

    def drafts(self, batch: int, ahead: Callable[[int], Pass] | None = None) -> Drafts:
        """`ahead(n)` is a pass with a row for each sequence, n tokens after its newest. A forecast has none."""
        contexts = self._contexts[:batch]
        guesses: Iterable[_Guess] = ()
        if self.head is not None:
            guesses = self._head_guesses(contexts, ahead)
        elif self.drafter is not None:
            guesses = self._fitted_guesses(contexts)
        tokens, chances = [], []
        for guess in guesses:
            tokens.append(guess.tokens[:, None])
            chances.append(guess.chances[:, None])
            contexts = guess.contexts
        copied, kinds = self.copies.drafts(contexts, LONGEST_RUN - 1 - len(tokens))
        each = torch.cat([*chances, self.copies.hit_rates[kinds]], 1).nan_to_num(0).clamp(0, 1)
        # A GPU's products may round upward along a row, and verifying a token needs all before it.
        self._chances[:batch] = each.cumprod(1).cummin(1).values
        return Drafts(torch.cat([*tokens, copied], 1), self._chances[:batch])

    def note_rows(self, hidden: Tensor, sampled: Tensor, step: Pass) -> Tensor:
        """Returns the rows' serials."""
        serials = self._next_serial + torch.arange(len(hidden), device=hidden.device)
        self._next_serial += len(hidden)
        if self._fitter is not None:
            assert step.middle_stream is not None
            self._fitter.store(serials, hidden, step.middle_stream)
        if self.head is not None:
            self.head.store(serials, self.head(hidden, sampled, step))
        return serials

    def advance(self, sampled: Tensor, accepted: Tensor, last_serials: Tensor) -> None:
        """Each sequence keeps the first `accepted` of its row of `sampled`."""
        recent = self._contexts[: len(sampled), 1:]
        window = accepted[:, None] + torch.arange(ngrams.CONTEXT, device=accepted.device)
        recent.copy_(torch.cat([recent, sampled], 1).gather(1, window))
        self._last_serials[: len(sampled)] = last_serials

    # Around a burst

    def wake(self, may_fit: bool) -> None:
        """When an idle sampler gets work. `may_fit` says whether there is memory for the drafter's updates."""
        self._may_fit = may_fit
        self._unlearned = {}
        self._passes_since_learning = self._learning_passes = _LEARNING_PASSES

    def load(self, burst: Burst, batch: int) -> None:
        """Before its passes. Without drafts, each has `batch` rows."""
        self._next_serial.fill_(self._decoded_rows)
        self._decoded_rows += burst.passes * (burst.drafted_rows or batch)
        self._passes_since_learning += burst.passes
        self._unlearned |= dict.fromkeys(burst.sequences)
        if burst.drafted_rows:
            self._learning_passes = _LEARNING_PASSES
            self._load_contexts(burst.sequences)

    def _load_contexts(self, running: Sequence[SequenceState]) -> None:
        contexts = [
            [sequence.serials[-1], sequence.prefix.salt, *sequence.last_tokens(ngrams.CONTEXT)]
            for sequence in running
        ]
        loaded = to_device(torch.from_numpy(np.array(contexts, np.int64)), self._device)
        self._last_serials[: len(running)] = loaded[:, 0]
        self._contexts[: len(running)] = loaded[:, 1:]

    @property
    def _is_time_to_learn(self) -> bool:
        return self._passes_since_learning >= self._learning_passes

    def forecast(self, burst: Burst) -> Tensor | None:
        """After a burst's passes: the chances of drafts, for the planner. Passes without any get some now and then."""
        running = burst.sequences
        if not burst.drafted_rows:
            if not self._is_time_to_learn:
                return None
            self._learn_new_tokens(running)
            self._learning_passes = min(2 * self._learning_passes, _MOST_LEARNING_PASSES)
            self._load_contexts(running)
            self.drafts(len(running))
        return self._chances[: len(running)]

    def learn(self, running: Sequence[SequenceState]) -> None:
        """From earlier bursts' tokens. A GPU is busy with this one's meanwhile, which hides the host's part."""
        if self._is_time_to_learn:
            self._learn_new_tokens(running)
        fitter = self._fitter
        while fitter is not None and self._may_fit and fitter.is_due and self.planner.pay_for_update():
            fitter.update(self._decoded_rows, self.copies.hit_rates)

    def _learn_new_tokens(self, running: Sequence[SequenceState]) -> None:
        new = take_new_tokens(self._unlearned)
        self._unlearned = dict.fromkeys(running)
        self._passes_since_learning = 0
        windows = to_device(torch.from_numpy(new.text), self._device).unfold(0, ngrams.CONTEXT, 1)
        for first in range(0, len(new.places), _TOKENS_AT_ONCE):
            some = slice(first, first + _TOKENS_AT_ONCE)
            serials = new.serials[some]
            columns = np.stack(
                [new.places[some] - ngrams.CONTEXT, new.salts[some], new.text[new.places[some]], serials]
            )
            starts, salts, tokens, rows = to_device(torch.from_numpy(columns), self._device)
            contexts = torch.cat([salts[:, None], windows[starts]], 1)
            guesses, kinds = self.copies.learn(contexts, tokens, rows != NO_ROW)
            if self._fitter is not None:
                sampled = np.flatnonzero(serials >= oldest_kept_row(self._decoded_rows))
                labels = torch.stack([tokens, guesses, kinds], 1)[
                    to_device(torch.from_numpy(sampled), self._device)
                ]
                self._fitter.label(serials[sampled], new.earlier_serials[some][sampled], labels)
