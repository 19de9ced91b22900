"""The sampler's own thread. The GPU waits while it does anything else, so it only moves ids and log-probs."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fp4rl.errors import UsageError
from fp4rl.response import Response
from fp4rl.sampler import Request, Sampler, Sampling
from fp4rl.serving.refusals import Refusal

# The event loop would take the GIL just as the next burst is being launched. After this long the GPU has work.
_LAUNCH_SECONDS = 0.002

_log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """The part of `response` from `start` on is new."""

    choice: int
    response: Response
    start: int
    is_last: bool


News = list[Tokens] | Refusal


@dataclass(eq=False)
class Job:
    """The responses that one client asked for."""

    requests: Sequence[Request]
    sampling: Sampling
    news: asyncio.Queue[News] = field(default_factory=asyncio.Queue)


@dataclass
class _Place:
    job: Job
    choice: int
    delivered: int = 0


class Worker:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.is_healthy = sampler, True
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._places: dict[int, _Place] = {}
        self._tickets: dict[Job, dict[int, int]] = {}
        """Of the unfinished choices. The newest job is last."""
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._is_stopping = False
        self._unposted: list[tuple[Job, News]] = []
        self._delay = _LAUNCH_SECONDS * (sampler.model.device.type == "cuda")

    def probe(self) -> None:
        """Samples one token. The first time, this also compiles kernels."""
        self.sampler.generate([Request((0, 0), 0)], Sampling(1))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Refuses what is under way, and whatever comes later."""
        self._is_stopping = True
        self._orders.put(lambda: None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, job: Job) -> None:
        if self._is_stopping:
            raise Refusal.shutting_down()
        self._orders.put(functools.partial(self._admit, job))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        """Frees the cache of one choice, or of all. Those that have ended are passed over."""
        self._orders.put(functools.partial(self._drop, job, choice))

    def _run(self) -> None:
        if (device := self.sampler.model.device).type == "cuda":
            # Each thread has its own current device.
            torch.cuda.set_device(device)
        while not self._is_stopping:
            if not self._places or not self._orders.empty():
                self._orders.get()()
                continue
            try:
                self._step()
            except Exception as error:
                self._recover(error)
        while not self._orders.empty():
            self._orders.get()()
        for job in list(self._tickets):
            self._refuse(job, Refusal.shutting_down())

    def _admit(self, job: Job) -> None:
        tickets = self._tickets[job] = {}
        try:
            for choice, request in enumerate(job.requests):
                tickets[choice] = self.sampler.add(request, job.sampling)
                self._places[tickets[choice]] = _Place(job, choice)
        except UsageError as error:
            self._refuse(job, Refusal(400, str(error)))
        except Exception as error:
            self._recover(error)

    def _drop(self, job: Job, choice: int | None = None) -> None:
        tickets = self._tickets.get(job, {})
        for dropped in list(tickets) if choice is None else tickets.keys() & {choice}:
            del self._places[ticket := tickets.pop(dropped)]
            try:
                self.sampler.abort(ticket)
            except Exception:
                _log.exception("the sampler could not drop a response")
        if not tickets:
            self._tickets.pop(job, None)

    def _step(self) -> None:
        ended = self.sampler.step()
        news: dict[Job, list[Tokens]] = {}
        for ticket, place in self._places.items():
            if ticket in ended:
                tokens = Tokens(place.choice, ended[ticket], place.delivered, True)
            elif (part := self.sampler.so_far(ticket, place.delivered)) is not None:
                tokens = Tokens(place.choice, part, 0, False)
                place.delivered += len(part)
            else:
                continue
            news.setdefault(place.job, []).append(tokens)
        for place in [self._places[ticket] for ticket in ended if ticket in self._places]:
            self._drop(place.job, place.choice)
        self.is_healthy = True
        self._deliver(list(news.items()), self._delay if self._places else 0)

    def _recover(self, error: Exception) -> None:
        """The newest job is the likeliest cause. The others go on from their tokens, or fail in their turn."""
        _log.error("the sampler failed", exc_info=error)
        job = next(reversed(self._tickets))
        if len(self._tickets) == 1:
            self._drop(job)
            try:
                self.probe()
                self.is_healthy = True
            except Exception:
                self.is_healthy = False
        self._refuse(job, Refusal.failure(error))

    def _refuse(self, job: Job, refusal: Refusal) -> None:
        self._drop(job)
        self._deliver([(job, refusal)], 0)

    def _deliver(self, news: Sequence[tuple[Job, News]], delay: float) -> None:
        # After a forced exit the loop is closed, and nobody is waiting.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._post, news, delay)

    def _post(self, news: Sequence[tuple[Job, News]], delay: float) -> None:
        """On the event loop. One list holds everything, so that later news never overtakes delayed news."""
        self._unposted += news
        self._loop.call_later(delay, self._hand_out)

    def _hand_out(self) -> None:
        news, self._unposted = self._unposted, []
        for job, item in news:
            job.news.put_nowait(item)
