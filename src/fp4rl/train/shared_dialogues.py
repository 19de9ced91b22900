"""Dialogues split among ranks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fp4rl.dialogues.dialogue import Episode
from fp4rl.dialogues.runner import Dialogues
from fp4rl.policy import Policy
from fp4rl.response import Response
from fp4rl.runs.interrupts import Abandoned
from fp4rl.sampler import Request, Sampling
from fp4rl.tasks import Prompt, RewardError
from fp4rl.tasks.rewards.attempts import Attempt, Rewards


def _as_json(episode: Episode) -> dict[str, Any]:
    response = episode.response
    attempt = episode.attempt._asdict()
    attempt["problem"] = episode.attempt.problem.messages
    attempt["scores"] = [vars(score) for score in episode.attempt.scores]
    return {
        "prompt_ids": response.prompt_ids,
        "logprobs": response.sampler_logprobs.tolist(),
        "loss_mask": response.sampled.tolist(),
        "attempt": attempt,
        "counts": episode.counts,
        "longest_turn": episode.longest_turn,
    }


def _from_json(sent: dict[str, Any], prompt: Prompt) -> Episode:
    fields = dict(sent["attempt"])
    fields["problem"] = replace(prompt.problem, messages=fields["problem"])
    fields["scores"] = [Rewards(**score) for score in fields["scores"]]
    response = Response(
        sent["prompt_ids"],
        fields["token_ids"],
        sent["logprobs"],
        fields["finished"],
        is_remote=True,
        loss_mask=sent["loss_mask"],
    )
    return Episode(response, Attempt(**fields), Counter(sent["counts"]), sent["longest_turn"])


def play_on_all_ranks(
    dialogues: Dialogues,
    policy: Policy,
    prompts: Sequence[Prompt],
    requests: Sequence[Request],
    sampling: Sampling,
    steps: tuple[int, int],
    stop_requests: Sequence[int],
) -> list[Episode]:
    """Each rank plays whole groups, and gets everyone's. `steps` are those done and planned."""
    world = policy.world
    group_size = len(requests) // len(prompts)
    groups = world.share(len(prompts))
    share = slice(groups.start * group_size, groups.stop * group_size)
    own: list[Episode] = []

    def play() -> list[dict[str, Any]] | None:
        own_prompts = prompts[groups.start : groups.stop]
        try:
            own[:] = dialogues.play(
                policy.sampler, own_prompts, requests[share], sampling, steps, stop_requests=stop_requests
            )
        except Abandoned:
            return None
        return list(map(_as_json, own)) if world.is_distributed else []

    parts = world.each(play, RewardError)
    if None in parts:
        raise Abandoned
    sent = [each for part in parts for each in part]
    everyones = [_from_json(each, prompts[index // group_size]) for index, each in enumerate(sent)]
    everyones[share] = own
    return everyones
