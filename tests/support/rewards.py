"""Reward functions, as a user would write them."""

import os
import signal
import time


def varied(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


def constant(completions, **columns):
    return [0.1] * len(completions)


def fails_on_the_third_step(completion_ids, trainer_state):
    return [1 / (2 - trainer_state.global_step) * len(ids) + ids[0] for ids in completion_ids]


def hangs(completions):
    time.sleep(60)


def only_for_small_sums(completion_ids, label):
    """Most groups have no signal, so ranks have different amounts to learn from."""
    return [float(sum(ids) % 7) * (int(total) < 8) for ids, total in zip(completion_ids, label, strict=True)]


def kills_the_second_rank(completion_ids, trainer_state):
    if os.environ.get("DOOMED_RANK") == os.environ.get("RANK", "") and trainer_state.global_step == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return varied(completion_ids)


def even_tokens(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def right_if_easy(completion_ids, label):
    return [
        1.0 if kind == "easy" else sum(ids) % 7 / 7 for ids, kind in zip(completion_ids, label, strict=True)
    ]


def peaks_after_two_steps(completion_ids, label, trainer_state):
    """On rows that are labelled `held out`."""
    score = 1 - abs(trainer_state.global_step - 2) / 8
    training = right_if_easy(completion_ids, label)
    return [score if kind == "held out" else reward for kind, reward in zip(label, training, strict=True)]
