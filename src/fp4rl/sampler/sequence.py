"""A sequence, which is a response in the making, and the cache pages that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.backends.cache import SCRATCH_PAGE, pages_for
from fp4rl.response import Response
from fp4rl.sampler.settings import Request, Sampling

NO_ROW = -1
"""The serial of a token that was not sampled."""

Outputs = dict[str, NDArray[Any]]
"""What decoding gives for each token: `logprobs`, and any of a Response's cutoffs, routes, top_ids and top_logprobs."""


@dataclass(eq=False)
class Prefix:
    """A prompt without its last token. All sequences with that prompt share its pages."""

    tokens: tuple[int, ...]
    salt: int
    """Its own in the sampler's life, so that drafts are copied only within one group."""
    pages: list[list[int]] = field(default_factory=list)
    """For each pool."""
    readers: int = 0
    """The sequences that hold its pages."""
    is_filled: bool = False
    routes: NDArray[np.int16] | None = None
    requests: int = 0
    """Those that run, and those that wait."""
    is_learned: bool = False
    """Whether drafts can be copied from it yet."""


class _Share(NamedTuple):
    """A sequence's part of a burst."""

    outputs: Outputs
    """The whole batch's, [tokens, sequences, ...]."""
    column: int
    tokens: int
    """How many it kept."""


class SequenceState:
    """All that the sampler knows of one request, from add() until it is retired."""

    def __init__(
        self, request: Request, sampling: Sampling, prefix: Prefix, pauses: bool = False, pools: int = 1
    ) -> None:
        """One that `pauses` is kept when it ends, so that it can go on with another turn."""
        self.request = request
        self.sampling = sampling
        self.prefix = prefix
        self.pauses = pauses
        self.prefix_pages = pages_for(len(prefix.tokens))
        self.pages = self._empty_pages(pools, sampling.max_new_tokens)
        """Its row of each pool's page table: the prefix's pages, and then its own."""
        self.held_pages = 0
        """Filled entries of `pages`, the prefix's included."""
        self.cached_inputs = 0
        """Between turns, how many of its inputs the cache still holds."""
        self._stop_ids = frozenset(sampling.stop_ids)
        self._earlier_turns: Outputs = {}
        """With zeros for the tokens that were inserted."""
        self._insertions: list[slice] = []
        self._unrouted = 0
        """How many of the last inserted tokens still lack their routes."""
        self.start_over()

    def _empty_pages(self, pools: int, tokens: int) -> NDArray[np.int32]:
        return np.full((pools, self.prefix_pages + pages_for(tokens)), SCRATCH_PAGE, np.int32)

    def start_over(self) -> None:
        self.inputs = [self.request.prompt_ids[-1]]
        """The prompt's last token, and then the response so far."""
        self.generated = 0
        self.serials = [NO_ROW]
        """With a speculator, the row that sampled each input."""
        self.learned_tokens = 0
        """How many of the generated tokens the speculator has seen."""
        self._start_turn()

    @property
    def own_pages(self) -> int:
        """Filled entries of `pages` after the prefix's."""
        return max(self.held_pages - self.prefix_pages, 0)

    @property
    def room(self) -> int:
        """How many more tokens its limit and its pages allow."""
        return min(self.limit, (self.held_pages - self.prefix_pages) * PAGE_TOKENS) - self.generated

    def last_tokens(self, count: int) -> list[int]:
        """Of prompt and response together, after zeros if there are too few."""
        tokens = self.inputs[-count:]
        if missing := count - len(tokens):
            earlier = self.prefix.tokens[-missing:]
            return [0] * (missing - len(earlier)) + [*earlier, *tokens]
        return tokens

    def _start_turn(self) -> None:
        self.finished = False
        self.turn_start = self.generated
        self.limit = self.generated + self.sampling.max_new_tokens
        self._bursts: list[_Share] = []
        """Those of this turn."""

    def extend(self, tokens: list[int], serials: list[int], outputs: Outputs, column: int) -> bool:
        """Keeps a burst's tokens up to the first EOS or stop text, and says whether the turn has ended."""
        if not self._stop_ids.isdisjoint(tokens):
            first_stop = min(map(tokens.index, self._stop_ids.intersection(tokens)))
            tokens = tokens[: first_stop + 1]
            self.finished = True
        stop_texts = self.sampling.stop_texts
        if stop_texts is not None:
            count = stop_texts.completed_by(self.inputs[1 + self.turn_start :], tokens)
            if count is not None:
                tokens = tokens[:count]
                self.finished = True
        self.inputs += tokens
        self.serials += serials[: len(tokens)]
        self.generated += len(tokens)
        # The column is cut out only at the end, because the GPU waits for the host between bursts.
        self._bursts.append(_Share(outputs, column, len(tokens)))
        return self.finished or self.generated == self.limit

    def insert(self, tokens: Sequence[int]) -> None:
        """Starts the next turn after these."""
        for name, values in self._outputs().items():
            zeros = np.zeros((len(tokens), *values.shape[1:]), values.dtype)
            self._earlier_turns[name] = np.concatenate([values, zeros])
        self._insertions.append(slice(self.generated, self.generated + len(tokens)))
        self._unrouted = len(tokens)
        self.serials += [NO_ROW] * len(tokens)
        self.inputs += tokens
        self.generated += len(tokens)
        self._start_turn()
        pages = self._empty_pages(len(self.pages), self.limit)
        pages[:, : self.held_pages] = self.pages[:, : self.held_pages]
        self.pages = pages

    def note_routes(self, routes: NDArray[np.int16]) -> None:
        """Takes those of the last inputs that were put into the cache, which no decoding step gives."""
        if self._unrouted:
            self._earlier_turns["routes"][-self._unrouted :] = routes[-self._unrouted :]
            self._unrouted = 0

    def _burst_outputs(self, name: str, first_burst: int = 0) -> list[NDArray[Any]]:
        return [outputs[name][:count, column] for outputs, column, count in self._bursts[first_burst:]]

    def _output_names(self) -> list[str]:
        """A burst has cut-offs for all of its sequences if any of them is cut."""
        return [name for name in self._bursts[0].outputs if name != "cutoffs" or self.sampling.is_cut]

    def _outputs(self) -> Outputs:
        """A row for each token of all turns."""
        joined = {}
        for name in self._output_names():
            parts = self._burst_outputs(name)
            if self._earlier_turns:
                parts.insert(0, self._earlier_turns[name])
            joined[name] = np.concatenate(parts)
        return joined

    def since(self, start: int) -> Response:
        """Part of a turn that is under way, without routes.

        Only the last bursts are read, so that streaming a long response stays cheap.
        """
        tokens = np.array(self.inputs[1 + start :], np.int64)
        first_burst = len(self._bursts)
        covered = 0
        while covered < len(tokens):
            first_burst -= 1
            covered += self._bursts[first_burst].tokens
        fields: dict[str, Any] = {
            name: np.concatenate(self._burst_outputs(name, first_burst))[-len(tokens) :]
            for name in self._output_names()
            if name != "routes"
        }
        logprobs = fields.pop("logprobs")
        return Response(self.request.prompt_ids, tokens, logprobs, finished=False, **fields)

    def response(self) -> Response:
        fields: dict[str, Any] = self._outputs()
        if self.prefix.routes is not None:
            fields["routes"] = np.concatenate([self.prefix.routes, fields["routes"]])
        if self.pauses:
            fields["loss_mask"] = np.ones(self.generated, np.bool_)
            for inserted in self._insertions:
                fields["loss_mask"][inserted] = False
        tokens = np.array(self.inputs[1:], np.int64)
        logprobs = fields.pop("logprobs")
        return Response(self.request.prompt_ids, tokens, logprobs, self.finished, **fields)
