"""The trainer's side of the tools: a connection to each response's session, on which it asks without waiting."""

import contextlib
import resource
import threading
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from fp4rl.errors import UsageError
from fp4rl.processes.parent import Channel, ConnectionLost, RemoteError, Worker
from fp4rl.processes.tree import SECONDS_BETWEEN_READINGS, Stopwatch, kill_tree
from fp4rl.tasks.rewards.attempts import RewardError
from fp4rl.tasks.tools import session
from fp4rl.tasks.tools.toolbox import SOLE, Sources, Toolbox
from fp4rl.tasks.user_code import Importer, worker_failures_as

# A call that is overdue interrupts itself, and keeps its environment. Only one that cannot is killed.
_GRACE_SECONDS = 3.0
# For the run's own files, and the grader's processes.
_SPARE_FILES = 64
_VARIABLES = {
    # With fixed hashes, a set of texts has the same order after a resume.
    "PYTHONHASHSEED": "0",
    # OpenMP's threads do not survive a fork, in any library.
    "OMP_NUM_THREADS": "1",
    # Without it, torch.cuda.is_available() on import would spoil CUDA for every fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def environment_failure(method: str, error: ConnectionLost | TimeoutError) -> str:
    how = "did not return within --reward-timeout" if isinstance(error, TimeoutError) else "ended its process"
    return f"the environment's {method} {how}. Fix it."


class Environment(NamedTuple):
    schemas: list[dict[str, Any]]
    """Those of its methods, and of the tools that all environments share."""
    columns: list[str]
    """Those that its reset needs."""
    responds: bool
    reward: str | None
    """Its class's name, if it has get_reward."""


class SessionConnection:
    def __init__(self, channel: Channel, pid: int | None) -> None:
        """Without a `pid`, the session runs on a thread."""
        self._channel = channel
        self._pid = pid
        self._awaits_reply = False
        self.sent_at = 0.0
        self._limit = 0.0
        self._next_reading = 0.0
        self._stopwatch = Stopwatch(None)

    def fileno(self) -> int:
        """For waiting on many at once."""
        return self._channel.connection.fileno()

    def send(self, method: str, *arguments: Any, seconds: float) -> None:
        """Calls a method of the Session."""
        self._channel.send(method, *arguments, seconds=seconds)
        self._awaits_reply = True
        self.sent_at = time.monotonic()
        self._stopwatch = Stopwatch(self._pid)
        self._limit = seconds if self._pid is None else seconds + _GRACE_SECONDS
        self._next_reading = self.sent_at + min(self._limit, SECONDS_BETWEEN_READINGS)

    def is_overdue(self) -> bool:
        """Cheap enough to ask at every step of decoding."""
        now = time.monotonic()
        if now < self._next_reading:
            return False
        left = self._limit - self._stopwatch.read()
        self._next_reading = now + min(left, SECONDS_BETWEEN_READINGS)
        return left <= 0

    def receive(self, seconds: float = 0) -> dict[str, Any]:
        """Raises TimeoutError if no reply comes within `seconds`, and ConnectionLost if the process has died."""
        try:
            reply = self._channel.receive(seconds)
        except RemoteError as error:
            self._awaits_reply = False
            raise RewardError(str(error)) from None
        self._awaits_reply = False
        return reply

    def close(self) -> None:
        if self._awaits_reply and self._pid is not None:
            kill_tree(self._pid)
        self._awaits_reply = False
        self._channel.close()


class ToolHost:
    def __init__(self, sources: Sources, importer: Importer | None, seconds: float) -> None:
        """With an `importer`, the tools run on threads of this process. `seconds` limit making an environment."""
        self._sources = sources
        self._worker: Worker | None = None
        self._toolbox = Toolbox(sources, importer) if importer else None
        toolbox = self._ask_once("describe_toolbox", seconds=seconds)
        self.left_out: list[str] = toolbox["left_out"]
        self.environments = {
            name: Environment(**self._ask_once("describe_environment", name, seconds=seconds))
            for name in toolbox["environments"]
        }
        sole = self.environments.get(SOLE)
        self.schemas: list[dict[str, Any]] = sole.schemas if sole else toolbox["schemas"]
        """Those that every problem offers."""
        self.has_tools = bool(self.schemas) or any(each.schemas for each in self.environments.values())
        self.responds = any(each.responds for each in self.environments.values())
        rewards = dict.fromkeys(each.reward for each in self.environments.values() if each.reward)
        self.reward_name = "+".join(rewards) or None
        """The environments', if any has get_reward."""

    def _ask_once(self, method: str, *arguments: Any, seconds: float) -> dict[str, Any]:
        with contextlib.closing(self.open(0)) as connection:
            connection.send(method, *arguments, seconds=seconds)
            try:
                return connection.receive(seconds)
            except (ConnectionLost, TimeoutError) as error:
                raise UsageError(environment_failure("constructor", error)) from None

    def most_sessions(self) -> int:
        """How many may be open at once, within the system's limit on this process's open files."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        free = limit - len(list(Path("/dev/fd").iterdir())) - _SPARE_FILES
        # A session on a thread has both ends of its connection here.
        files_each = 2 if self._toolbox else 1
        return max(free // files_each, 1)

    def open(self, seed: int) -> SessionConnection:
        """Starts a response's session. `seed` is for the random generators of its process."""
        if self._toolbox:
            ours, theirs = Pipe()
            threading.Thread(
                target=session.serve_on_thread, args=(theirs, self._toolbox), daemon=True
            ).start()
            return SessionConnection(Channel(ours), pid=None)
        with worker_failures_as(RewardError, "the tools"):
            if self._worker is None or self._worker.is_closed:
                self._worker = Worker(session.__name__, [self._sources], variables=_VARIABLES)
            channel, pid = self._worker.fork(seed)
        return SessionConnection(channel, pid)

    def close(self) -> None:
        """Ends the tools' process. Another open() starts a new one."""
        if self._worker:
            self._worker.close()
