"""Reward functions in a process of their own, for as long as a run lasts."""

import asyncio
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from fp4rl.errors import UsageError
from fp4rl.processes import Worker, ending_if_orphaned, reply
from fp4rl.tasks.rewards.attempts import Attempt, RewardError, Rewards
from fp4rl.tasks.rewards.functions import load_functions


def out_of_time(name: str, seconds: float) -> RewardError:
    return RewardError(
        f"the reward function {name} did not return within {seconds:g} seconds. Fix what it waits for, or raise "
        "--reward-timeout."
    )


class RewardProcess:
    def __init__(self, names: Sequence[str], seconds: float) -> None:
        self.names, self.seconds = list(names), seconds
        self._start()

    def _start(self) -> None:
        self._worker = Worker(__name__)
        self.close = self._worker.close
        title = f"the reward function {', '.join(self.names)}"
        found = self._worker.ask((sys.path, self.names), title, UsageError)
        self.columns: list[list[str]] = found["columns"]
        """For each function, those that the data must have."""
        self.read_environments: list[bool] = found["read_environments"]

    def call(self, index: int, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        if not self.close.alive:
            self._start()
        question, name = (index, (list(attempts), step, steps), self.seconds), self.names[index]
        try:
            return Rewards(
                **self._worker.ask(question, f"the reward function {name}", RewardError, self.seconds)
            )
        except TimeoutError:
            raise out_of_time(name, self.seconds) from None


def serve(trainer: Connection) -> None:
    sys.path[:], names = trainer.recv()
    try:
        # One loop for all steps, so that a function's clients and locks stay usable.
        functions = load_functions(names, asyncio.Runner().run)
    except UsageError as error:
        return reply(trainer, error=str(error))
    reply(
        trainer,
        columns=[f.columns for f in functions],
        read_environments=[f.reads_environments for f in functions],
    )
    while True:
        index, arguments, seconds = trainer.recv()
        with ending_if_orphaned(seconds):
            try:
                reply(trainer, **vars(functions[index](*arguments)))
            except UsageError as error:
                reply(trainer, error=str(error))
