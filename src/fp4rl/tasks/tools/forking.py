"""The process that imports the tools once, and forks a copy of itself for each response.

So a call that has to be killed costs no other response its state, and no response sees what another has done.
"""

import gc
import os
import random
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from fp4rl.errors import UsageError
from fp4rl.processes import ending_if_orphaned, ignore_stop_signals, kill_group, reply
from fp4rl.tasks.tools.session import answer_questions
from fp4rl.tasks.tools.toolbox import Toolbox


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def _serve_response(toolbox: Toolbox, descriptor: int, seed: int) -> None:
    """Never returns."""
    try:
        os.setpgid(0, 0)
        ignore_stop_signals()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(descriptor, False)
        _seed(seed)
        answer_questions(toolbox, Connection(descriptor), ending_if_orphaned)
        with ending_if_orphaned(0):
            # An environment's files and folders go with it.
            gc.collect()
            sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        kill_group(os.getpid())
        os._exit(1)


def serve(trainer: Connection) -> None:
    sys.path[:], sources = trainer.recv()
    try:
        toolbox = Toolbox(sources)
    except UsageError as error:
        return reply(trainer, error=str(error))
    # Children leave no zombies, and their collections touch no shared page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    reply(trainer)
    while True:
        descriptor, seed = recv_handle(trainer), trainer.recv()
        if not (child := os.fork()):
            _serve_response(toolbox, descriptor, seed)
        os.close(descriptor)
        reply(trainer, process=child)
