"""The process that runs users' reward functions, for as long as a run lasts. It replies in JSON."""

import asyncio
import faulthandler
import json
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

from fp4rl.errors import UsageError
from fp4rl.tasks.function_reward import load_functions

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_ORPHAN_SECONDS = 10


def _set_handlers(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _serve(trainer: Connection, runner: asyncio.Runner) -> None:
    def reply(**contents: Any) -> None:
        sys.stdout.flush()
        trainer.send_bytes(json.dumps(contents).encode())

    sys.path[:], names = trainer.recv()
    try:
        functions = load_functions(names, runner.run)
    except UsageError as error:
        return reply(error=str(error))
    reply(columns=[function.columns for function in functions])
    while True:
        index, arguments, seconds = trainer.recv()
        # If the trainer has been killed, nobody else would end a function that hangs. This needs no GIL.
        faulthandler.dump_traceback_later(
            min(seconds + _ORPHAN_SECONDS, 1e9), exit=True, file=sys.__stderr__ or 2
        )
        try:
            reply(**vars(functions[index](*arguments)))
        except UsageError as error:
            reply(error=str(error))
        faulthandler.cancel_dump_traceback_later()


def main(descriptor: int) -> None:
    # A cluster signals all of a job's processes, but the trainer decides when this one ends.
    _set_handlers(lambda *_: None)
    os.set_inheritable(descriptor, False)
    trainer = Connection(descriptor)
    os.register_at_fork(after_in_child=lambda: _set_handlers(signal.SIG_DFL))
    os.register_at_fork(after_in_child=trainer.close)
    try:
        # One loop for all steps, so that a function's clients and locks stay usable.
        _serve(trainer, asyncio.Runner())
    except (EOFError, ConnectionError):
        return
