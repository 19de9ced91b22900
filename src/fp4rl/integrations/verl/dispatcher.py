"""The one server that verl's agents call. It gives each request its place in its group, and a rank."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp4rl.errors import Fp4rlError, UsageError, require, require_choice

_MEDIA = ("image_data", "video_data", "audio_data")
_PARAMETERS = (
    *("temperature", "top_p", "top_k", "repetition_penalty", "logprobs"),
    *("max_tokens", "max_new_tokens", "stop_token_ids"),
)


class SamplingRequest(NamedTuple):
    number: int
    prompt_ids: tuple[int, ...]
    place: int
    """How many like it came before in this step. With the prompt, it decides the response's randomness."""
    max_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float
    top_p: float
    top_k: int


Advance = Callable[[Sequence[SamplingRequest]], Awaitable[Mapping[int, Any]]]
"""Takes new requests, and returns the outputs that are ready, by number. A text is the reason for a refusal."""


@dataclass
class _Rank:
    advance: Advance
    unsent: list[SamplingRequest] = field(default_factory=list)
    open: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class Dispatcher:
    """A step's responses depend neither on the number of ranks nor on the order in which requests arrive."""

    def __init__(self, ranks: Sequence[Advance], prompt_length: int, response_length: int) -> None:
        self._ranks = list(map(_Rank, ranks))
        self._numbers = itertools.count()
        self._response_length = response_length
        self._whole_length = prompt_length + response_length
        self._places: Counter[tuple[Any, ...]] = Counter()
        self._homes: dict[tuple[int, ...], _Rank] = {}
        self._failure: Exception | None = None

    async def generate(
        self, request_id: str, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> Any:
        try:
            for name in _MEDIA:
                require(not others.get(name), "a prompt", name, "be text alone")
            request = self._request(tuple(prompt_ids), sampling_params)
            # A group stays together, so that its prompt is read once.
            rank = self._homes.setdefault(
                request.prompt_ids, min(self._ranks, key=lambda rank: len(rank.open))
            )
            output = rank.open[request.number] = asyncio.get_running_loop().create_future()
            rank.unsent.append(request)
            rank.task = rank.task or asyncio.create_task(self._drive(rank))
            return await output
        except Exception as error:
            self._failure = self._failure or error
            raise

    async def finish(self) -> None:
        """Ends a step's sampling. verl would log a failed request and train without it, so this raises."""
        await asyncio.gather(*(rank.task for rank in self._ranks if rank.task))
        self._places.clear()
        self._homes.clear()
        if self._failure:
            raise Fp4rlError(f"a response could not be sampled: {self._failure}")

    def _request(self, prompt: tuple[int, ...], given: Mapping[str, Any]) -> SamplingRequest:
        for name in given:
            require_choice("a sampling parameter", name, _PARAMETERS)
        penalty = given.get("repetition_penalty", 1)
        require(penalty == 1, "repetition_penalty", penalty, "be 1")
        room = max(min(self._response_length, self._whole_length - len(prompt)), 1)
        limit = given.get("max_tokens") or given.get("max_new_tokens") or room
        shape = (given.get("temperature", 1.0), given.get("top_p", 1.0), max(given.get("top_k", 0), 0))
        place = self._places[prompt, shape]
        self._places[prompt, shape] += 1
        return SamplingRequest(
            next(self._numbers), prompt, place, limit, tuple(given.get("stop_token_ids") or ()), *shape
        )

    async def _drive(self, rank: _Rank) -> None:
        try:
            while rank.open:
                requests = rank.unsent
                rank.unsent = []
                for number, output in (await rank.advance(requests)).items():
                    waiting = rank.open.pop(number)
                    if isinstance(output, str):
                        waiting.set_exception(UsageError(output))
                    else:
                        waiting.set_result(output)
        except Exception as error:
            for waiting in rank.open.values():
                waiting.set_exception(error)
            rank.open = {}
            rank.unsent = []
        finally:
            rank.task = None
