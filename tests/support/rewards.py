"""Reward functions, as a user would write them."""

import time


def varied(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


def constant(completions, **columns):
    return [0.1] * len(completions)


def fails_on_the_third_step(completion_ids, trainer_state):
    return [1 / (2 - trainer_state.global_step) * len(ids) + ids[0] for ids in completion_ids]


def hangs(completions):
    time.sleep(60)
