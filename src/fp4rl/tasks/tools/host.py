"""The trainer's side of the tools: a line to each response's own process, on which it asks without waiting."""

import contextlib
import json
import sys
import threading
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.processes import Worker, kill_group
from fp4rl.tasks.rewards.attempts import RewardError
from fp4rl.tasks.tools.session import answer_questions
from fp4rl.tasks.tools.toolbox import Sources, Toolbox
from fp4rl.tasks.user_code import Importer

# A call that is overdue interrupts itself, and keeps its environment. Only one that cannot is killed.
_SECONDS_TO_GIVE_UP = 3.0
_TITLE = "the tools"


class LineLost(Exception):
    """Its process has died, or has been killed because it was overdue."""

    def __init__(self, was_overdue: bool) -> None:
        self.was_overdue = was_overdue


class Line:
    def __init__(self, connection: Connection, process: int | None) -> None:
        """Without `process`, a thread answers."""
        self.connection, self._process = connection, process
        self.asked_at = self.deadline = 0.0
        self._is_asking = False

    def ask(self, method: str, *arguments: Any, seconds: float) -> "Line":
        # If the other end has gone, answer() says so.
        with contextlib.suppress(ConnectionError):
            self.connection.send((method, arguments, seconds))
        self.asked_at, self._is_asking = time.monotonic(), True
        self.deadline = self.asked_at + seconds + _SECONDS_TO_GIVE_UP * bool(self._process)
        return self

    def answer(self) -> dict[str, Any]:
        """Once the connection is ready or the deadline has passed."""
        try:
            if not wait([self.connection], 0):
                raise LineLost(was_overdue=True)
            found = json.loads(self.connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise LineLost(was_overdue=False) from None
        self._is_asking = False
        if "error" in found:
            raise RewardError(found["error"])
        return dict(found)

    def close(self) -> None:
        if self._is_asking and self._process and not self.connection.closed:
            kill_group(self._process)
        self.connection.close()


class ToolHost:
    def __init__(self, sources: Sources, importer: Importer | None, seconds: float) -> None:
        """With an `importer`, the tools run on threads of this process. `seconds` limit making an environment."""
        self._sources = sources
        self._worker: Worker | None = None
        self._toolbox = Toolbox(sources, importer) if importer else None
        with contextlib.closing(self.open(0)) as line:
            wait([line.ask("describe", seconds=seconds).connection], min(seconds, 1e6))
            try:
                found = line.answer()
            except LineLost as lost:
                how = "did not return within --reward-timeout" if lost.was_overdue else "ended its process"
                raise UsageError(f"the environment's constructor {how}. Fix it.") from None
        self.schemas: list[dict[str, Any]] = found["schemas"]
        self.left_out: list[str] = found["left_out"]
        self.columns: list[str] = found["columns"]
        """Those that the environment's reset needs."""
        self.responds: bool = found["responds"]
        self.reward_name: str | None = found["reward"]
        """The environment's, if it has get_reward."""

    def open(self, seed: int) -> Line:
        """`seed` is for the random generators of the response's process."""
        ours, theirs = Pipe()
        if self._toolbox:
            threading.Thread(target=answer_questions, args=(self._toolbox, theirs), daemon=True).start()
            return Line(ours, None)
        with theirs:
            if self._worker is None or not self._worker.close.alive:
                # With fixed hashes, a set of texts has the same order after a resume.
                self._worker = Worker("fp4rl.tasks.tools.forking", {"PYTHONHASHSEED": "0"})
                self._worker.ask((sys.path, self._sources), _TITLE, RewardError)
            with contextlib.suppress(ConnectionError):
                send_handle(self._worker.connection, theirs.fileno(), 0)
        return Line(ours, self._worker.ask(seed, _TITLE, RewardError)["process"])

    def close(self) -> None:
        """Ends the tools' process. Another open() starts a new one."""
        if self._worker:
            self._worker.close()
