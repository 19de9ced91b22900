"""A response in the making, and the cache pages that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp4rl.backends import PAGE_TOKENS
from fp4rl.response import Response
from fp4rl.sampler.settings import Request, Sampling

SCRATCH_PAGE = 0
"""Takes the writes of rows that only pad a batch."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class Prefix:
    tokens: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    readers: int = 0
    is_filled: bool = False
    routes: NDArray[np.int16] | None = None
    requests: int = 0
    """Those that run, and those that wait."""


class Draft:
    def __init__(self, request: Request, sampling: Sampling, prefix: Prefix, pauses: bool = False) -> None:
        """One that `pauses` is kept when it ends, so that it can go on with another turn."""
        self.request, self.sampling, self.prefix, self.pauses = request, sampling, prefix, pauses
        self.prefix_pages = pages_for(len(prefix.tokens))
        self.pages = np.full(self.prefix_pages + pages_for(sampling.max_new_tokens), SCRATCH_PAGE, np.int32)
        self.held = 0
        """Filled entries of `pages`, the prefix's included."""
        self.reusable = 0
        """Between turns, how many of its inputs the cache still holds."""
        self._stop_ids = frozenset(sampling.stop_ids)
        self._earlier: dict[str, NDArray[Any]] = {}
        """The outputs of the turns before this one, with zeros for the tokens that were inserted."""
        self._insertions: list[slice] = []
        self._unrouted = 0
        self.start_over()

    def start_over(self) -> None:
        self.inputs, self.generated, self.finished = [self.request.prompt_ids[-1]], 0, False
        self._start_turn()

    def _start_turn(self) -> None:
        self.turn_start, self.limit = self.generated, self.generated + self.sampling.max_new_tokens
        self._bursts: list[dict[str, NDArray[Any]]] = []
        self._columns: list[int] = []

    def extend(self, tokens: list[int], outputs: dict[str, NDArray[Any]], column: int) -> bool:
        """Keeps a burst's tokens up to the first EOS or stop text, and says whether the turn has ended."""
        if not self._stop_ids.isdisjoint(tokens):
            tokens, self.finished = tokens[: min(map(tokens.index, self._stop_ids & {*tokens})) + 1], True
        stops = self.sampling.stop_texts
        if stops and (count := stops.completed_by(self.inputs[1 + self.turn_start :], tokens)):
            tokens, self.finished = tokens[:count], True
        self.inputs += tokens
        self.generated += len(tokens)
        # Cut out only at the end, because the GPU waits for the host between bursts.
        self._bursts.append(outputs)
        self._columns.append(column)
        return self.finished or self.generated == self.limit

    def insert(self, tokens: Sequence[int]) -> None:
        """Starts the next turn after these."""
        self._earlier = {
            name: np.concatenate([part, np.zeros((len(tokens), *part.shape[1:]), part.dtype)])
            for name, part in self._outputs().items()
        }
        self._insertions.append(slice(self.generated, self.generated + len(tokens)))
        self.inputs += tokens
        self.generated, self.finished, self._unrouted = self.generated + len(tokens), False, len(tokens)
        self._start_turn()
        pages = np.full(self.prefix_pages + pages_for(self.limit), SCRATCH_PAGE, np.int32)
        pages[: self.held], self.pages = self.pages[: self.held], pages

    def note_routes(self, routes: NDArray[np.int16]) -> None:
        """Takes those of the last inputs that were put into the cache, which no decoding step gives."""
        if self._unrouted:
            self._earlier["routes"][-self._unrouted :], self._unrouted = routes[-self._unrouted :], 0

    def _outputs(self, first_burst: int = 0) -> dict[str, NDArray[Any]]:
        last = list(zip(self._bursts[first_burst:], self._columns[first_burst:], strict=True))
        earlier = {} if first_burst else self._earlier
        return {
            name: np.concatenate(
                [*([earlier[name]] if earlier else []), *(outputs[name][:, at] for outputs, at in last)]
            )[: self.generated]
            for name in last[0][0]
        }

    def since(self, start: int) -> Response:
        """Without routes. Only the last bursts are read, so that streaming a long response stays cheap."""
        tokens, first, held = np.array(self.inputs[1 + start :], np.int64), len(self._bursts), 0
        while held < len(tokens):
            first -= 1
            held += len(self._bursts[first]["logprobs"])
        parts: dict[str, Any] = {
            name: part[-len(tokens) :] for name, part in self._outputs(first).items() if name != "routes"
        }
        return Response(self.request.prompt_ids, tokens, parts.pop("logprobs"), False, **parts)

    def response(self) -> Response:
        parts: dict[str, Any] = self._outputs()
        if self.prefix.routes is not None:
            parts["routes"] = np.concatenate([self.prefix.routes, parts["routes"]])
        if self.pauses:
            parts["loss_mask"] = np.ones(self.generated, np.bool_)
            for inserted in self._insertions:
                parts["loss_mask"][inserted] = False
        tokens, logprobs = np.array(self.inputs[1:], np.int64), parts.pop("logprobs")
        return Response(self.request.prompt_ids, tokens, logprobs, self.finished, **parts)
