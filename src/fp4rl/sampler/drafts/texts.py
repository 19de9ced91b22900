"""The tokens that sequences have gained, laid out for the copy table and the drafter to learn from."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fp4rl.backends.ngrams import CONTEXT
from fp4rl.sampler.scheduler import Indices
from fp4rl.sampler.sequence import NO_ROW, SequenceState


class NewTokens(NamedTuple):
    text: Indices
    """Each sequence's new tokens, after the CONTEXT before them."""
    places: Indices
    """[new tokens] within `text`, as are the rest."""
    salts: Indices
    serials: Indices
    """Of the rows that sampled them, or NO_ROW."""
    earlier_serials: Indices


def take_new_tokens(sequences: Iterable[SequenceState]) -> NewTokens:
    """Each token is taken once, and a group's prompt once for all of it."""
    text: list[int] = []
    serials: list[int] = []
    counts, salts = [], []
    for sequence in sequences:
        prefix = sequence.prefix
        count = sequence.generated - sequence.learned_tokens
        if not prefix.is_learned:
            count = len(sequence.request.prompt_ids) + sequence.generated
        prefix.is_learned = True
        sequence.learned_tokens = sequence.generated
        text += sequence.last_tokens(CONTEXT + count)
        own = sequence.serials[-CONTEXT - count :]
        serials += [NO_ROW] * (CONTEXT + count - len(own)) + own
        counts.append(count)
        salts.append(prefix.salt)
    owners = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(owners)) + CONTEXT * (owners + 1)
    rows = np.array(serials, np.int64)
    return NewTokens(
        np.array(text, np.int64), places, np.array(salts, np.int64)[owners], rows[places], rows[places - 1]
    )
