"""Dialogues split among ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fp4rl.dialogues.dialogue import Played
from fp4rl.dialogues.runner import Dialogues, GaveUp
from fp4rl.response import Response
from fp4rl.runs.interrupts import Abandoned
from fp4rl.sampler import Request, Sampling
from fp4rl.tasks import Prompt, RewardError
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.train.loop.engine import Engine


def _as_json(played: Played) -> dict[str, Any]:
    response, attempt = played.response, played.attempt
    sent = attempt._replace(scores=[])._asdict() | {"problem": attempt.problem.messages}
    return played._asdict() | {
        "response": (response.prompt_ids, response.sampler_logprobs.tolist(), response.sampled.tolist()),
        "attempt": sent | {"scores": list(map(vars, attempt.scores))},
    }


def _from_json(sent: dict[str, Any], prompt: Prompt, version: int) -> Played:
    (prompt_ids, logprobs, mask), fields = sent["response"], sent["attempt"]
    problem, scores = (
        replace(prompt.problem, messages=fields["problem"]),
        [Rewards(**s) for s in fields["scores"]],
    )
    attempt = Attempt(**fields | {"problem": problem, "scores": scores})
    arrays = np.array(attempt.token_ids, np.int64), np.array(logprobs, np.float32)
    response = Response(
        tuple(prompt_ids), *arrays, attempt.finished, version, is_remote=True, loss_mask=np.array(mask)
    )
    return Played(response, attempt, Counter(sent["counts"]), sent["longest_turn"])


def play_shared(
    dialogues: Dialogues,
    engine: Engine,
    prompts: Sequence[Prompt],
    requests: Sequence[Request],
    sampling: Sampling,
    step: int,
    stop_requests: Sequence[int],
) -> list[Played]:
    """Each rank plays whole groups, and gets everyone's."""
    world, size, own = engine.world, len(requests) // len(prompts), list[Played]()
    groups = world.share(len(prompts))
    share = slice(groups.start * size, groups.stop * size)

    def play() -> list[dict[str, Any]] | None:
        work = prompts[groups.start : groups.stop], requests[share], sampling, (step - 1, engine.config.steps)
        try:
            own.extend(dialogues.play(engine.sampler, *work, stop_requests=stop_requests))
        except GaveUp:
            return None
        return list(map(_as_json, own)) if world.is_distributed else []

    if None in (parts := world.each(play, RewardError)):
        raise Abandoned
    sent, version = (each for part in parts for each in part), step - 1
    everyones = [_from_json(each, prompts[at // size], version) for at, each in enumerate(sent)]
    everyones[share] = own
    return everyones
