import json
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

import pytest

from fp4rl.processes.parent import Channel, ConnectionLost, RemoteError, Worker
from tests.support import programs
from tests.support.processes import is_running
from tests.support.waiting import eventually

PROGRAM = programs.__name__


def ask(fork, *arguments):
    fork.send(*arguments, seconds=60)
    return fork.receive(60)


def test_a_worker_keeps_its_state_through_a_refusal_and_ends_when_closed():
    worker = Worker(PROGRAM)
    assert worker.ask("count", seconds=60)["calls"] == 1
    with pytest.raises(RemoteError, match="no, thanks"):
        worker.ask("refuse", seconds=60)
    assert worker.ask("count", seconds=60)["calls"] == 2
    worker.close()
    assert worker.is_closed and not is_running(worker.first_reply["pid"])


def test_a_time_limit_ends_a_worker_with_all_that_it_started(tmp_path):
    worker = Worker(PROGRAM)
    with pytest.raises(TimeoutError):
        worker.ask("hang", str(tmp_path / "pids"), seconds=2)
    pid, sleeper = (tmp_path / "pids").read_text().split()
    assert worker.is_closed and not is_running(pid)
    eventually(lambda: not is_running(sleeper), seconds=10)


def test_a_death_is_described():
    with pytest.raises(ConnectionLost, match="was ended by 'Killed"):
        Worker(PROGRAM).ask("die", seconds=60)


def test_forks_share_no_state_and_die_alone():
    worker = Worker(PROGRAM, [True])
    first, _ = worker.fork()
    second, second_pid = worker.fork()
    assert [ask(fork, "count")["calls"] for fork in (first, first, second)] == [1, 2, 1]
    with pytest.raises(ConnectionLost):
        ask(first, "die")
    assert ask(second, "count") == {"calls": 2, "pid": second_pid}
    second.close()
    eventually(lambda: not is_running(second_pid))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_stop_signals_are_left_to_the_parent(number):
    worker = Worker(PROGRAM, [True])
    fork, pid = worker.fork()
    os.kill(pid, number)
    os.kill(worker.first_reply["pid"], number)
    later, _ = worker.fork()
    assert ask(fork, "count")["calls"] == 1
    assert ask(later, "count")["calls"] == 1


def test_a_reply_is_never_unpickled():
    ours, theirs = Pipe()
    theirs.send({"pickled": True})
    with pytest.raises((UnicodeDecodeError, json.JSONDecodeError)):
        Channel(ours).receive()


def test_an_isolated_file_loads_neither_its_package_nor_the_users_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert str(tmp_path) in Worker(PROGRAM).ask("modules", seconds=60)["path"]
    found = Worker(Path(programs.__file__), is_isolated=True).ask("modules", seconds=60)
    assert str(tmp_path) not in found["path"]
    assert {"tests", "torch", "fp4rl.tasks"}.isdisjoint(found["modules"])


KILLED_PARENT = """
import os, signal, sys, time
from pathlib import Path
from fp4rl.processes.parent import Worker

worker = Worker("tests.support.programs", [True])
idle, idle_pid = worker.fork()
busy, busy_pid = worker.fork()
lone = Worker("tests.support.programs")
for channel, name in [(busy, "fork"), (lone._channel, "lone")]:
    sleepers = Path(sys.argv[1], name)
    sleepers.touch()
    channel.send("spin", str(sleepers), seconds=600)
    while not sleepers.read_text():
        time.sleep(0.01)
    print(sleepers.read_text())
print(worker.first_reply["pid"], lone.first_reply["pid"], idle_pid, busy_pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_parent_leaves_no_orphans(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (tmp_path / "pids").open("w") as output:
        command = [sys.executable, "-c", KILLED_PARENT, tmp_path]
        parent = subprocess.run(command, env=environment, stdout=output, timeout=60)
    pids = (tmp_path / "pids").read_text().split()
    assert parent.returncode == -signal.SIGKILL and len(pids) == 8
    eventually(lambda: not any(map(is_running, pids)), seconds=30)
