"""Many dialogues at once: the sampler decodes for some while the tools of others run."""

import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.dialogues.dialogue import Dialogue, Played, Rules, Waits
from fp4rl.sampler.sampler import Sampler
from fp4rl.sampler.settings import Request, Sampling
from fp4rl.tasks import Prompt, PromptSettings
from fp4rl.tasks.task import Task
from fp4rl.tasks.tools.host import Line

# Each may hold a process and a socket, and a process usually may have 1,024 sockets.
_MOST_AT_ONCE = 512
_SECONDS_BETWEEN_LOOKS, _SECONDS_BEFORE_GIVING_UP = 0.1, 0.5


class GaveUp(BaseException):
    """The caller wants to stop, and does not wait for a slow tool."""


class _Table:
    """The dialogues under way, by their places among the requests."""

    def __init__(self, sampler: Sampler, sampling: Sampling) -> None:
        self.sampler, self.sampling = sampler, sampling
        self.live: dict[int, tuple[Dialogue, Waits[Played]]] = {}
        self.played: dict[int, Played] = {}
        self.lines: dict[int, Line] = {}
        self._tickets: dict[int, int] = {}
        self._places: dict[int, int] = {}
        self._for_sampler: dict[int, Request | list[int] | None] = {}

    def advance(self, place: int, value: Any = None) -> None:
        try:
            wanted = self.live[place][1].send(value)
        except StopIteration as end:
            self.played[place], self._for_sampler[place] = end.value, None
            self.live.pop(place)[0].close()
            return
        if isinstance(wanted, Line):
            self.lines[place] = wanted
        else:
            self._for_sampler[place] = wanted

    def tell_sampler(self) -> None:
        for place in sorted(self._for_sampler):
            wanted = self._for_sampler.pop(place)
            if isinstance(wanted, Request):
                self._tickets[place] = self.sampler.add(wanted, self.sampling, pauses=True)
                self._places[self._tickets[place]] = place
            elif wanted is None:
                self.sampler.abort(self._tickets.pop(place))
            else:
                self.sampler.resume(self._tickets[place], wanted)

    def decode(self) -> None:
        for ticket, response in self.sampler.step().items():
            self.advance(self._places[ticket], response)

    def hear_tools(self, patience: float) -> None:
        now = time.monotonic()
        ready = (
            set(wait([line.connection for line in self.lines.values()], patience)) if self.lines else set()
        )
        for place in [p for p, line in self.lines.items() if line.connection in ready or line.deadline < now]:
            del self.lines[place]
            self.advance(place)

    def clear(self) -> None:
        for dialogue, _ in self.live.values():
            dialogue.close()
        for ticket in self._tickets.values():
            self.sampler.abort(ticket)


class Dialogues:
    def __init__(self, task: Task, tokenizer: Tokenizer, prompting: PromptSettings, room: int) -> None:
        """`room` is the model's positions less one turn."""
        assert task.host is not None
        chat, self._notify, self._noted = (
            prompting.chat_format(tokenizer, task.schemas),
            task.notify,
            set[str](),
        )
        self.rules = Rules(task.host, chat, task.settings, prompting, task.reward.is_graded, room, self._note)
        # A template that refuses a second turn should say so now.
        for role in ["tool"] * bool(task.schemas) + ["user"] * task.host.responds:
            chat.between([{"role": role, "name": "tool", "content": "result"}], is_closed=True)

    def _note(self, fault: str, detail: str) -> None:
        if fault not in self._noted:
            self._noted.add(fault)
            self._notify(
                f"The first of the {fault}, which the model is told of and the metrics count: {detail:.400}"
            )

    def play(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        sampling: Sampling,
        steps: tuple[int, int] = (0, 0),
        progress: Callable[[int], None] | None = None,
        stop_requests: Sequence[object] = (),
    ) -> list[Played]:
        """`requests` holds an equal group for each prompt. `steps` are those done and planned, for the rewards.

        Once `stop_requests` holds anything, a slow tool raises GaveUp.
        """
        table, started, most = _Table(sampler, sampling), 0, min(2 * sampler.max_batch, _MOST_AT_ONCE)
        group_size = len(requests) // max(len(prompts), 1)
        try:
            while len(table.played) < len(requests):
                done = len(table.played)
                # Outside exact mode a result depends on its batch. Turns then start together, whatever tools took.
                if sampler.model.backend.exact or not (sampler.busy or table.lines):
                    while started < len(requests) and len(table.live) < most:
                        # A group's environments draw the same numbers, so that its rewards can be compared.
                        dialogue = Dialogue(self.rules, requests[started - started % group_size].stream)
                        script = dialogue.play(
                            prompts[started // group_size], requests[started].stream, *steps
                        )
                        table.live[started] = dialogue, script
                        table.advance(started)
                        started += 1
                    table.tell_sampler()
                table.decode()
                table.hear_tools(0 if sampler.busy else _SECONDS_BETWEEN_LOOKS)
                long_ago = time.monotonic() - _SECONDS_BEFORE_GIVING_UP
                if (
                    stop_requests
                    and not sampler.busy
                    and any(each.asked_at < long_ago for each in table.lines.values())
                ):
                    raise GaveUp
                if progress and len(table.played) > done:
                    progress(len(table.played) - done)
        finally:
            table.clear()
        return [table.played[place] for place in range(len(requests))]
