"""Many dialogues at once: the sampler decodes for some while the tools of others run."""

import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait

from fp4rl.chat import Tokenizer
from fp4rl.chat.formats import DROPS_REASONING
from fp4rl.dialogues.dialogue import Coroutine, Dialogue, DialogueContext, Episode
from fp4rl.response import Response
from fp4rl.runs.interrupts import Abandoned
from fp4rl.sampler.sampler import Sampler
from fp4rl.sampler.settings import Request, Sampling
from fp4rl.tasks import Prompt, PromptSettings
from fp4rl.tasks.task import Task
from fp4rl.tasks.tools.host import SessionConnection

# Each may hold a process.
_MOST_AT_ONCE = 512
_POLL_SECONDS = 0.1
_SECONDS_BEFORE_ABANDONING = 0.5


class _Batch:
    """The dialogues of one call of `play`, by the indices of their requests."""

    def __init__(self, sampler: Sampler, sampling: Sampling) -> None:
        self.sampler = sampler
        self.sampling = sampling
        self.running: dict[int, tuple[Dialogue, Coroutine[Episode]]] = {}
        self.finished: dict[int, Episode] = {}
        self.waiting_for_tools: dict[int, SessionConnection] = {}
        self._ticket_of_index: dict[int, int] = {}
        self._index_of_ticket: dict[int, int] = {}
        self._for_sampler: dict[int, Request | list[int] | None] = {}
        """A first turn's request, the ids before a later turn, or None for a dialogue that has ended."""

    def start(self, index: int, dialogue: Dialogue, coroutine: Coroutine[Episode]) -> None:
        self.running[index] = (dialogue, coroutine)
        self._advance(index)

    def _advance(self, index: int, response: Response | None = None) -> None:
        dialogue, coroutine = self.running[index]
        try:
            wanted = coroutine.send(response)
        except StopIteration as end:
            self.finished[index] = end.value
            self._for_sampler[index] = None
            del self.running[index]
            dialogue.close()
            return
        if isinstance(wanted, SessionConnection):
            self.waiting_for_tools[index] = wanted
        else:
            self._for_sampler[index] = wanted

    def submit_turns(self) -> None:
        for index in sorted(self._for_sampler):
            wanted = self._for_sampler.pop(index)
            if isinstance(wanted, Request):
                ticket = self.sampler.add(wanted, self.sampling, pauses=True)
                self._ticket_of_index[index] = ticket
                self._index_of_ticket[ticket] = index
            elif wanted is None:
                self.sampler.abort(self._ticket_of_index.pop(index))
            else:
                self.sampler.resume(self._ticket_of_index[index], wanted)

    def decode(self) -> None:
        for ticket, response in self.sampler.step().items():
            self._advance(self._index_of_ticket[ticket], response)

    def poll_tools(self, seconds: float) -> None:
        """Goes on with those whose tools reply within `seconds`, or are overdue."""
        if not self.waiting_for_tools:
            return
        ready = set(wait([each.fileno() for each in self.waiting_for_tools.values()], seconds))
        due = [
            index
            for index, connection in self.waiting_for_tools.items()
            if connection.fileno() in ready or connection.is_overdue()
        ]
        for index in due:
            del self.waiting_for_tools[index]
            self._advance(index)

    @property
    def waits_for_slow_tool(self) -> bool:
        long_ago = time.monotonic() - _SECONDS_BEFORE_ABANDONING
        return not self.sampler.busy and any(
            each.sent_at < long_ago for each in self.waiting_for_tools.values()
        )

    def close(self) -> None:
        for dialogue, _ in self.running.values():
            dialogue.close()
        for ticket in self._ticket_of_index.values():
            self.sampler.abort(ticket)


class Dialogues:
    def __init__(self, task: Task, tokenizer: Tokenizer, prompting: PromptSettings, room: int) -> None:
        """`room` is the model's positions less one turn."""
        assert task.host is not None
        self._notify = task.notify
        self._reported_faults: set[str] = set()
        chat = prompting.chat_format(tokenizer, task.schemas)
        self._context = DialogueContext(
            host=task.host,
            chat=chat,
            settings=task.settings,
            prompting=prompting,
            for_math=task.reward.is_graded,
            max_prefix_tokens=room,
            on_fault=self._report_first,
        )
        roles = ["tool"] if task.schemas else []
        if task.host.responds:
            roles.append("user")
        for role in roles:
            # A template that refuses a second turn should say so now.
            chat.between([{"role": role, "name": "tool", "content": "result"}], is_closed=True)
        if task.settings.max_turns != 1 and any(map(chat.drops_reasoning, roles)):
            task.notify(DROPS_REASONING)

    def _report_first(self, fault: str, detail: str) -> None:
        if fault not in self._reported_faults:
            self._reported_faults.add(fault)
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
    ) -> list[Episode]:
        """`requests` holds an equal group for each prompt. `steps` are those done and planned, for the rewards.

        Once `stop_requests` holds anything, a slow tool raises Abandoned.
        """
        batch = _Batch(sampler, sampling)
        most_running = min(2 * sampler.max_batch, _MOST_AT_ONCE, self._context.host.most_sessions())
        group_size = len(requests) // max(len(prompts), 1)

        def start(index: int) -> None:
            group = index // group_size
            # A group's environments draw the same numbers, so that its rewards can be compared.
            dialogue = Dialogue(self._context, seed=requests[group * group_size].stream)
            batch.start(index, dialogue, dialogue.play(prompts[group], requests[index].stream, *steps))

        started = 0
        try:
            while len(batch.finished) < len(requests):
                finished_before = len(batch.finished)
                # Outside exact mode a result depends on its batch. Turns then start together, whatever tools took.
                if sampler.model.backend.exact or not (sampler.busy or batch.waiting_for_tools):
                    while started < len(requests) and len(batch.running) < most_running:
                        start(started)
                        started += 1
                    batch.submit_turns()
                batch.decode()
                batch.poll_tools(0 if sampler.busy else _POLL_SECONDS)
                if stop_requests and batch.waits_for_slow_tool:
                    raise Abandoned
                if progress and len(batch.finished) > finished_before:
                    progress(len(batch.finished) - finished_before)
        finally:
            batch.close()
        return [batch.finished[index] for index in range(len(requests))]
