"""Run as a script: trains in forked processes that are killed at random moments, resuming each time."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from fp4rl.runs import RunFolder
from fp4rl.train import TrainConfig, Trainer


def start(settings):
    """Forking saves each process its imports."""
    process = os.fork()
    if not process:
        try:
            Trainer(
                TrainConfig(**settings, resume=RunFolder(settings["out"]).exists()), lambda _: None
            ).train()
            os._exit(0)
        finally:
            os._exit(1)
    return process


def finish(process):
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def is_saving(out):
    return any(out.glob("checkpoints/*.partial")) or (out / ".model.fp4rl.partial").exists()


def main(settings, folder, kills):
    Trainer(TrainConfig(**settings, out=str(folder / "whole")), lambda _: None).train()
    began = time.monotonic()
    assert finish(start(settings | {"out": str(folder / "timed")})) == 0
    duration, generator, outcomes = time.monotonic() - began, random.Random(0), []
    while len(outcomes) < kills:
        out = folder / f"killed-{generator.random()}"
        process = start(settings | {"out": str(out)})
        time.sleep(generator.uniform(0, duration))
        # Every other kill waits for a save to be under way.
        while len(outcomes) % 2 and not is_saving(out) and not (out / "model").exists():
            time.sleep(0.0005)
        os.kill(process, signal.SIGKILL)
        if finish(process):
            outcomes.append({"out": str(out), "during_a_save": is_saving(out)})
            assert finish(start(settings | {"out": str(out)})) == 0
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
