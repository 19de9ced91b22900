"""A worker's program, which runs whichever of its functions a request names."""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from fp4rl.errors import UsageError
from fp4rl.processes import child

CALLS = []


def count():
    CALLS.append(None)
    return {"calls": len(CALLS), "pid": os.getpid()}


def modules():
    return {"modules": list(sys.modules), "path": sys.path}


def refuse():
    raise UsageError("no, thanks")


def hang(file):
    sleeper = subprocess.Popen(["sleep", "60"])
    Path(file).write_text(f"{os.getpid()} {sleeper.pid}")
    time.sleep(60)


def spin(file):
    """Holds the GIL, and has one child in its process group and one outside it."""
    sleepers = [subprocess.Popen(["sleep", "60"], start_new_session=apart) for apart in (False, True)]
    Path(file).write_text(" ".join(str(sleeper.pid) for sleeper in sleepers))
    return {"power": 9**9**9**9}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _answer(name, *arguments):
    return globals()[name](*arguments)


def serve(parent, forks=False):
    child.reply(parent, {"pid": os.getpid()})
    if forks:
        child.serve_forks(parent, functools.partial(child.serve_requests, answer=_answer))
    child.serve_requests(parent, _answer)
