"""The sampler's own thread. The GPU waits while it does anything else, so it only moves ids and log-probs."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from fp4rl.errors import UsageError
from fp4rl.response import Response
from fp4rl.sampler import Request, Sampler, Sampling
from fp4rl.serving.fields import ApiError
from fp4rl.serving.scoring import score_with_prompt

# The event loop would take the GIL just as the next burst is being launched. After this long the GPU has work.
_LAUNCH_SECONDS = 0.002

_log = logging.getLogger(__name__)


class Tokens(NamedTuple):
    """The part of `response` from `start` on is new."""

    choice: int
    response: Response
    start: int
    is_last: bool
    prompt: Response | None = None
    """The prompt from its second token on, with log-probs, if the job asks for them."""


Outputs = list[Tokens] | ApiError
"""What one step gave a job, or why the job ends."""


@dataclass(eq=False)
class Job:
    """The responses that one client asked for."""

    requests: Sequence[Request]
    sampling: Sampling | None
    """None samples nothing."""
    prompt_alternatives: int | None = None
    """With a number, each response comes whole, with its prompt's log-probs and that many likeliest tokens."""
    outputs: asyncio.Queue[Outputs] = field(default_factory=asyncio.Queue)


@dataclass
class _Choice:
    job: Job
    index: int
    delivered: int = 0


@dataclass
class _Progress:
    """A job's unfinished choices."""

    waiting: deque[_Choice] = field(default_factory=deque)
    tickets: dict[int, int] = field(default_factory=dict)
    """Of those that the sampler has, by index. The newest is last."""
    unscored: deque[tuple[int, Response]] = field(default_factory=deque)
    """Those that have ended, and wait for the pass over their prompt."""


class Worker:
    """Jobs share the batch evenly, so the sampler is given no more than it decodes at once."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.is_healthy = True
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[int, _Choice] = {}
        """By ticket. The newest is last."""
        self._jobs: dict[Job, _Progress] = {}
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
            if not self._jobs or not self._commands.empty():
                self._run_command()
                continue
            self._fill_batch()
            try:
                self._step()
            except Exception as error:
                # The newest is the likeliest cause. The others go on from their tokens, or fail in their turn.
                self._recover(next(reversed(self._running.values())).job, error)
            self._score_one()
        while not self._commands.empty():
            self._run_command()
        for job in list(self._jobs):
            self._refuse(job, ApiError.shutting_down())

    def _run_command(self) -> None:
        command = self._commands.get()
        command()

    def _admit(self, job: Job) -> None:
        progress = self._jobs[job] = _Progress()
        if job.sampling is None:
            for index, request in enumerate(job.requests):
                progress.unscored.append((index, Response(request.prompt_ids, np.zeros(0, np.int64))))
            return
        progress.waiting.extend(_Choice(job, index) for index in range(len(job.requests)))
        # If the cache is too small for any of them, the job is refused before its answer begins.
        longest = max(job.requests, key=lambda request: len(request.prompt_ids))
        with self._failing_alone(job):
            self.sampler.abort(self.sampler.add(longest, job.sampling))

    def _fill_batch(self) -> None:
        while waiting := [progress for progress in self._jobs.values() if progress.waiting]:
            progress = min(waiting, key=lambda progress: len(progress.tickets))
            is_full = len(self._running) == self.sampler.max_batch
            if is_full and (progress.tickets or not self._free_a_place()):
                return
            choice = progress.waiting.popleft()
            assert choice.job.sampling is not None
            with self._failing_alone(choice.job):
                ticket = self.sampler.add(choice.job.requests[choice.index], choice.job.sampling)
                progress.tickets[choice.index] = ticket
                self._running[ticket] = choice

    def _free_a_place(self) -> bool:
        """The largest job's newest response starts over later. Only exact mode would give it the same tokens."""
        largest = max(self._jobs.values(), key=lambda progress: len(progress.tickets))
        if len(largest.tickets) < 2 or not self.sampler.model.backend.exact:
            return False
        _, ticket = largest.tickets.popitem()
        largest.waiting.appendleft(self._abort(ticket))
        return True

    def _abort(self, ticket: int) -> _Choice:
        try:
            self.sampler.abort(ticket)
        except Exception:
            _log.exception("the sampler could not drop a response")
        return self._running.pop(ticket)

    def _drop(self, job: Job, index: int | None = None) -> None:
        progress = self._jobs.get(job)
        if progress is None:
            return
        if index is None:
            for ticket in self._jobs.pop(job).tickets.values():
                self._abort(ticket)
            return
        if index in progress.tickets:
            self._abort(progress.tickets.pop(index))
        else:
            progress.waiting = deque(choice for choice in progress.waiting if choice.index != index)
        self._forget_if_done(job)

    def _forget_if_done(self, job: Job) -> None:
        progress = self._jobs[job]
        if not (progress.waiting or progress.tickets or progress.unscored):
            del self._jobs[job]

    def _step(self) -> None:
        if not self._running:
            return
        ended = self.sampler.step()
        outputs: dict[Job, list[Tokens]] = {}
        for ticket, choice in self._running.items():
            if choice.job.prompt_alternatives is not None:
                if ticket in ended:
                    self._jobs[choice.job].unscored.append((choice.index, ended[ticket]))
                continue
            if ticket in ended:
                tokens = Tokens(choice.index, ended[ticket], choice.delivered, is_last=True)
            elif (part := self.sampler.so_far(ticket, choice.delivered)) is not None:
                tokens = Tokens(choice.index, part, 0, is_last=False)
                choice.delivered += len(part)
            else:
                continue
            outputs.setdefault(choice.job, []).append(tokens)
        for choice in [self._running[ticket] for ticket in ended if ticket in self._running]:
            self._drop(choice.job, choice.index)
        self.is_healthy = True
        self._deliver(list(outputs.items()), self._delay if self._running else 0)

    def _score_one(self) -> None:
        """One between two steps, so that the others' streams flow. Jobs take turns."""
        job = next((job for job, progress in self._jobs.items() if progress.unscored), None)
        if job is None:
            return
        progress = self._jobs[job] = self._jobs.pop(job)
        index, response = progress.unscored.popleft()
        with self._failing_alone(job):
            prompt = None
            if job.prompt_alternatives is not None:
                temperature = 1.0 if job.sampling is None else job.sampling.temperature
                model = self.sampler.model
                prompt, response = score_with_prompt(model, response, temperature, job.prompt_alternatives)
            self._deliver([(job, [Tokens(index, response, 0, is_last=True, prompt=prompt)])], 0)
            self._forget_if_done(job)

    @contextlib.contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self._refuse(job, ApiError(400, str(error)))
        except Exception as error:
            self._recover(job, error)

    def _recover(self, job: Job, error: Exception) -> None:
        _log.error("the sampler failed", exc_info=error)
        self._drop(job)
        if not self._running:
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
