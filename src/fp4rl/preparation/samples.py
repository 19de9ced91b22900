"""The BF16 model's own responses, which calibration and distillation learn from."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fp4rl.errors import UsageError
from fp4rl.preparation.compensation import COMPENSATION_PROBLEMS
from fp4rl.preparation.config import PrepareConfig
from fp4rl.preparation.moments import CALIBRATION_PROBLEMS
from fp4rl.response import Response
from fp4rl.runs import RunFolder
from fp4rl.runs.folder import ROLLOUTS
from fp4rl.sampler import Request, group_requests
from fp4rl.tasks import Prompt
from fp4rl.tasks.data.order import DataOrder

_MOST_HELD_OUT = 256


class Split(NamedTuple):
    """Of one list of responses: one for each held-out prompt, then a group for each prompt to learn from."""

    held_out: int
    groups: int
    group_size: int

    def firsts(self, responses: Sequence[Response], most: int) -> Sequence[Response]:
        """One response for each prompt to learn from."""
        return responses[self.held_out :: self.group_size][:most]

    def group(self, responses: Sequence[Response], index: int) -> Sequence[Response]:
        return responses[self.held_out + index * self.group_size :][: self.group_size]


def groups_per_step(config: PrepareConfig) -> int:
    return -(-config.batch_size // config.samples)


def plan_requests(prompts: Sequence[Prompt], config: PrepareConfig) -> tuple[Split, list[Request]]:
    """No more is sampled than will be used."""
    if len(prompts) < 2:
        raise UsageError(
            f"data is {config.data!r}, but has one usable prompt. Preparing needs one to learn from and one to "
            "measure on, and does best with thousands."
        )
    order = [prompts[index].ids for index in DataOrder(len(prompts), config.seed).take(len(prompts))]
    held_out = min(max(min(config.problems, len(order)) // 8, 1), _MOST_HELD_OUT)
    observed = COMPENSATION_PROBLEMS if config.compensates else CALIBRATION_PROBLEMS
    wanted = max(config.distill_steps * groups_per_step(config), observed)
    learned = order[held_out:][: min(config.problems, wanted)]
    split = Split(held_out, len(learned), config.samples if config.distill_steps else 1)
    # A prompt that comes again gets another response.
    seen = Counter[tuple[int, ...]]()
    requests = group_requests(order[:held_out], 1, config.seed, 0, seen)
    requests += group_requests(learned, split.group_size, config.seed, 0, seen)
    return split, requests


def store_samples(work: RunFolder, responses: Sequence[Response]) -> None:
    """With their prompts, because a chat template may write today's date into them."""
    work.append(
        ROLLOUTS, ({"prompt_ids": r.prompt_ids, "token_ids": r.token_ids.tolist()} for r in responses)
    )


def stored_samples(work: RunFolder, count: int, vocabulary: int) -> list[Response]:
    def are_tokens(ids: Any) -> bool:
        return (
            isinstance(ids, list) and bool(ids) and all(type(i) is int and 0 <= i < vocabulary for i in ids)
        )

    pairs: list[Any] = [(row.get("prompt_ids"), row.get("token_ids")) for row in work.rows(ROLLOUTS)]
    if len(pairs) != count or not all(map(are_tokens, itertools.chain(*pairs))):
        raise UsageError(f"{work.path / ROLLOUTS} is damaged. Delete {work.path} to start again.")
    return list(itertools.starmap(Response, pairs))
