"""Several decoding passes that are planned ahead, so that the host need not look between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS, PagedCache
from fp4rl.backends.cache import SCRATCH_PAGE
from fp4rl.backends.states import MOST_UNSETTLED
from fp4rl.sampler.scheduler import Indices, slots_at
from fp4rl.sampler.sequence import Outputs, SequenceState
from fp4rl.sampler.settings import stream_uniforms
from fp4rl.sampler.verifying import LONGEST_RUN


class Burst(NamedTuple):
    sequences: Sequence[SequenceState]
    passes: int
    drafted_rows: int
    """The rows of a pass with drafts. With 0 there are none, and each sequence has one row."""
    tokens: Indices
    """[sequences]: the first pass's inputs."""
    prefix_lengths: Indices
    room: Indices
    """The most tokens that each sequence may gain."""
    settled_limits: Indices
    """A recurrent state must not advance beyond these positions."""
    page_table: NDArray[np.int32]
    """[pools, sequences, pages]."""
    positions: Indices
    """[the most tokens that any could gain, sequences], as are the rest."""
    uniforms: NDArray[np.float64]
    slots: Indices
    """One such matrix for each pool."""

    @classmethod
    def of(
        cls,
        running: Sequence[SequenceState],
        page_table: NDArray[np.int32],
        passes: int,
        cache: PagedCache,
        drafted_rows: int = 0,
    ) -> "Burst":
        tokens = np.array([sequence.inputs[-1] for sequence in running], np.int64)
        prefix_lengths = np.array([len(sequence.prefix.tokens) for sequence in running], np.int64)
        generated = np.array([sequence.generated for sequence in running], np.int64)
        streams = np.array([sequence.request.stream for sequence in running], np.uint64)
        room = np.array([sequence.room for sequence in running], np.int64)
        settled_limits = np.full(len(running), np.iinfo(np.int32).max, np.int64)
        if cache.holds_states:
            # A turn may end at any of the burst's tokens, and the next one must go on from there.
            pauses = np.array([sequence.pauses for sequence in running])
            settled_limits[pauses] = (prefix_lengths + generated + 1)[pauses]
            room[pauses] = room[pauses].clip(max=MOST_UNSETTLED)
        ahead = np.arange(passes * LONGEST_RUN if drafted_rows else passes)[:, None]
        # Positions, slots and random numbers all follow from a token's place in the response.
        # Rows beyond the room only pad a pass: they read what the last one reads, and write nothing that is kept.
        numbers = generated + np.minimum(ahead, room - 1)
        # A sequence's own tokens start on a new page, since others share the prefix's last one.
        prefix_padding = -prefix_lengths % PAGE_TOKENS
        slots = slots_at(page_table, prefix_lengths + prefix_padding + numbers)
        return cls(
            running,
            passes,
            drafted_rows,
            tokens,
            prefix_lengths,
            room,
            settled_limits,
            page_table,
            positions=prefix_lengths + numbers,
            slots=np.where(ahead < room, slots, SCRATCH_PAGE * PAGE_TOKENS),
            uniforms=stream_uniforms(streams, numbers),
        )


class Decoded(NamedTuple):
    counts: Indices
    """[sequences]: how many tokens each has gained."""
    tokens: Indices
    """[the greatest count, sequences, ...], as are the rest."""
    outputs: Outputs
    serials: Indices | None = None
    """Of the rows that sampled the tokens, if there is a speculator."""
    chances: NDArray[np.float32] | None = None
    """A forecast of drafts, if one was made."""
    seconds: float | None = None
    """For all passes, if they were replayed on a GPU."""

    @classmethod
    def of(cls, arrays: Outputs, seconds: float | None) -> "Decoded":
        """Copies what it keeps. Without `counts` among the `arrays`, every sequence has all of their tokens."""
        most, sequences = arrays["tokens"].shape
        counts = arrays.pop("counts", np.full(sequences, most)).copy()
        chances = arrays.pop("chances").copy() if "chances" in arrays else None
        outputs = {name: array[: counts.max()].copy() for name, array in arrays.items()}
        tokens = outputs.pop("tokens")
        serials = outputs.pop("serials", None)
        return cls(counts, tokens, outputs, serials, chances, seconds)
