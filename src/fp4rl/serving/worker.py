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
from fp4rl.serving.protocol import ApiError

# The event loop would take the GIL just as the next burst is being launched. After this long the GPU has work.
_LAUNCH_SECONDS = 0.002

_log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """The part of `response` from `start` on is new."""

    choice: int
    response: Response
    start: int
    is_last: bool


Outputs = list[Tokens] | ApiError
"""What one step gave a job, or why the job ends."""


@dataclass(eq=False)
class Job:
    """The responses that one client asked for."""

    requests: Sequence[Request]
    sampling: Sampling
    outputs: asyncio.Queue[Outputs] = field(default_factory=asyncio.Queue)


@dataclass
class _RunningChoice:
    job: Job
    choice: int
    delivered: int = 0


class Worker:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.is_healthy = True
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[int, _RunningChoice] = {}
        self._tickets: dict[Job, dict[int, int]] = {}
        """Of the unfinished choices. The newest job is last."""
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._is_stopping = False
        self._unposted: list[tuple[Job, Outputs]] = []
        self._delay = _LAUNCH_SECONDS if sampler.model.device.type == "cuda" else 0.0

    def probe(self) -> None:
        """Samples one token. The first time, this also compiles kernels."""
        self.sampler.generate([Request((0, 0), 0)], Sampling(1))

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Refuses what is under way, and whatever comes later."""
        self._is_stopping = True
        self._commands.put(lambda: None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, job: Job) -> None:
        if self._is_stopping:
            raise ApiError.shutting_down()
        self._commands.put(functools.partial(self._admit, job))

    def cancel(self, job: Job, choice: int | None = None) -> None:
        """Frees the cache of one choice, or of all. Those that have ended are passed over."""
        self._commands.put(functools.partial(self._drop, job, choice))

    def _run(self) -> None:
        device = self.sampler.model.device
        if device.type == "cuda":
            # Each thread has its own current device.
            torch.cuda.set_device(device)
        while not self._is_stopping:
            if not self._running or not self._commands.empty():
                self._run_command()
                continue
            try:
                self._step()
            except Exception as error:
                self._recover(error)
        while not self._commands.empty():
            self._run_command()
        for job in list(self._tickets):
            self._refuse(job, ApiError.shutting_down())

    def _run_command(self) -> None:
        command = self._commands.get()
        command()

    def _admit(self, job: Job) -> None:
        tickets = self._tickets[job] = {}
        try:
            for choice, request in enumerate(job.requests):
                tickets[choice] = self.sampler.add(request, job.sampling)
                self._running[tickets[choice]] = _RunningChoice(job, choice)
        except UsageError as error:
            self._refuse(job, ApiError(400, str(error)))
        except Exception as error:
            self._recover(error)

    def _drop(self, job: Job, choice: int | None = None) -> None:
        tickets = self._tickets.get(job, {})
        choices = list(tickets) if choice is None else [choice]
        for dropped in choices:
            if dropped not in tickets:
                continue
            ticket = tickets.pop(dropped)
            del self._running[ticket]
            try:
                self.sampler.abort(ticket)
            except Exception:
                _log.exception("the sampler could not drop a response")
        if not tickets:
            self._tickets.pop(job, None)

    def _step(self) -> None:
        ended = self.sampler.step()
        outputs: dict[Job, list[Tokens]] = {}
        for ticket, running in self._running.items():
            if ticket in ended:
                tokens = Tokens(running.choice, ended[ticket], running.delivered, is_last=True)
            elif (part := self.sampler.so_far(ticket, running.delivered)) is not None:
                tokens = Tokens(running.choice, part, 0, is_last=False)
                running.delivered += len(part)
            else:
                continue
            outputs.setdefault(running.job, []).append(tokens)
        for running in [self._running[ticket] for ticket in ended if ticket in self._running]:
            self._drop(running.job, running.choice)
        self.is_healthy = True
        self._deliver(list(outputs.items()), self._delay if self._running else 0)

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
        self._refuse(job, ApiError.failure(error))

    def _refuse(self, job: Job, error: ApiError) -> None:
        self._drop(job)
        self._deliver([(job, error)], 0)

    def _deliver(self, outputs: Sequence[tuple[Job, Outputs]], delay: float) -> None:
        # After a forced exit the loop is closed, and nobody is waiting.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._post, outputs, delay)

    def _post(self, outputs: Sequence[tuple[Job, Outputs]], delay: float) -> None:
        """On the event loop. One list holds everything, so that later outputs never overtake delayed ones."""
        self._unposted += outputs
        self._loop.call_later(delay, self._hand_out)

    def _hand_out(self) -> None:
        for job, outputs in self._unposted:
            job.outputs.put_nowait(outputs)
        self._unposted.clear()
