"""Reward functions that behave in a run's first step, and then do not."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


def _after_the_first_step(trouble):
    def reward(completion_ids, trainer_state, log_extra):
        fine = [float(sum(ids) % 7) for ids in completion_ids]
        return trouble(fine, log_extra) if trainer_state.global_step else fine

    return reward


def _swallows_everything(*_):
    Path(os.environ["CHILD_FILE"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    while True:
        try:
            time.sleep(600)
        except BaseException:
            continue


async def _cancels_itself(*_):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


def _signals_and_dawdles(*_):
    for process in (os.getpid(), os.getppid()):
        os.kill(process, int(os.environ["STOP_SIGNAL"]))
    time.sleep(600)


backtracks = _after_the_first_step(lambda *_: re.fullmatch("(x+x+)+y", "x" * 80))
swallows = _after_the_first_step(_swallows_everything)
exits = _after_the_first_step(lambda *_: sys.exit(0))
vanishes = _after_the_first_step(lambda *_: os._exit(0))
crashes = _after_the_first_step(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
cancelled = _after_the_first_step(_cancels_itself)
fails_lazily = _after_the_first_step(lambda fine, _: (fine[99] for _ in fine))
enormous = _after_the_first_step(lambda fine, _: [10**5000] * len(fine))
by_index = _after_the_first_step(lambda fine, _: dict(enumerate(fine)))
wanders = _after_the_first_step(lambda fine, log: os.chdir("/") or log("odd", [{(1, 2): {3}}] * 99) or fine)
dawdles = _after_the_first_step(_signals_and_dawdles)

CALLS = []


async def remembers(completions, log_metric):
    CALLS.append(asyncio.get_running_loop())
    log_metric("calls", len(CALLS))
    log_metric("loops", len(set(CALLS)))
    log_metric("process", os.getpid())
    return [1] * len(completions)


def two(completions):
    return [2] * len(completions)


def weighted(completions, weight):
    return [index % 2 * own for index, own in enumerate(weight)]


def fails_in_evaluation(completions, trainer_state):
    return [index / (2 - trainer_state.global_step) for index in range(len(completions))]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {
        "score": ground_truth["target"] + extra_info["bonus"],
        "length": len(solution_str),
        "from": data_source,
    }
