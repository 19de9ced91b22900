"""Reward functions in a process of their own, which can be stopped whatever they do."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.attempts import Attempt, RewardError, Rewards

_START = "import sys; sys.path[:0] = sys.argv[2:]; from fp4rl.tasks.reward_worker import main; main(int(sys.argv[1]))"
_SECONDS_TO_LEAVE = 2


def out_of_time(name: str, seconds: float) -> RewardError:
    return RewardError(
        f"the reward function {name} did not return within {seconds:g} seconds. Fix what it waits for, or raise "
        "--reward-timeout."
    )


def _end(process: subprocess.Popen[bytes], connection: Connection, owner: int, patience: float) -> None:
    """With everything that it started. With patience, its files are flushed first."""
    if os.getpid() != owner:
        return
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class RewardProcess:
    def __init__(self, names: Sequence[str], seconds: float) -> None:
        self.names, self.seconds = list(names), seconds
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.close = weakref.finalize(
            self, _end, self._process, self._connection, os.getpid(), _SECONDS_TO_LEAVE
        )
        reply = self._ask((sys.path, self.names), ", ".join(self.names), None, UsageError)
        self.columns: list[list[str]] = reply["columns"]
        """For each function, those that the data must have."""

    def _ask(self, question: object, name: str, seconds: float | None, failure: type[UsageError]) -> Any:
        try:
            self._connection.send(question)
            if not self._connection.poll(seconds and min(seconds, 1e6)):
                raise out_of_time(name, self.seconds)
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self.close()
            status = self._process.returncode
            how = (
                f"was ended by {signal.strsignal(-status)!r}"
                if status < 0
                else f"exited with status {status}"
            )
            raise failure(f"the process of the reward function {name} {how}. Fix the function.") from None
        except BaseException:
            self.close.detach()
            _end(self._process, self._connection, os.getpid(), 0)
            raise
        if "error" in reply:
            raise failure(reply["error"])
        return reply

    def call(self, index: int, attempts: Sequence[Attempt], step: int, steps: int) -> Rewards:
        if not self.close.alive:
            self._start()
        question = (index, (list(attempts), step, steps), self.seconds)
        return Rewards(**self._ask(question, self.names[index], self.seconds, RewardError))
