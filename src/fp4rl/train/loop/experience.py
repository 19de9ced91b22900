"""Collecting a step's problems, responses, rewards and advantages."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fp4rl.evaluation import attempts_of
from fp4rl.models import Tokenizer
from fp4rl.objectives import group_advantages, overlong_penalty
from fp4rl.runs import Response
from fp4rl.tasks import Prompt, Reward, RewardError
from fp4rl.tasks.reward_process import out_of_time
from fp4rl.tasks.rewards import Attempt, Rewards, mean_of_known
from fp4rl.train.loop.batch import Sample
from fp4rl.train.loop.clock import Clock
from fp4rl.train.loop.engine import Engine
from fp4rl.train.loop.interrupts import Abandoned, OutOfTime, time_limit


class DataOrder:
    """A fresh shuffle for each epoch. The seed and `position` are its whole state."""

    def __init__(self, size: int, seed: int, position: int = 0) -> None:
        self.size, self.seed, self.position = size, seed, position
        self._epoch, self._shuffle = -1, np.arange(0)

    def take(self, count: int) -> list[int]:
        taken = []
        for position in range(self.position, self.position + count):
            epoch, place = divmod(position, self.size)
            if epoch != self._epoch:
                # NumPy keeps a bit generator's raw stream stable across versions, but not Generator's shuffles.
                keys = np.random.PCG64([self.seed, epoch]).random_raw(self.size)
                self._epoch, self._shuffle = epoch, np.argsort(keys, kind="stable")
            taken.append(int(self._shuffle[place]))
        self.position += count
        return taken


def _has_signal(group: Sequence[Sample]) -> bool:
    return any(sample.advantage for sample in group)


class Collector:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, prompts: Sequence[Prompt], reward: Reward
    ) -> None:
        self.engine, self.config = engine, engine.config
        self.tokenizer, self.prompts, self.reward = tokenizer, prompts, reward
        self.order = DataOrder(len(prompts), self.config.seed)
        self.stop_requests: Sequence[int] = ()
        """Once this holds anything, slow rewards are abandoned."""

    def collect(self, step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        """The samples to learn from, and metrics over everything that was sampled."""
        config = self.config
        seen: Counter[tuple[int, ...]] = Counter()
        groups: list[list[Sample]] = []
        logged: list[dict[str, float]] = []
        for _ in range(1 + config.resample_rounds):
            prompts = [self.prompts[index] for index in self.order.take(config.prompts_per_step)]
            with clock.phase("rollout"):
                responses = self.engine.rollout([prompt.ids for prompt in prompts], step, seen)
            with clock.phase("reward"):
                attempts = attempts_of(prompts, responses, self.tokenizer)
                rewards = self.rewards(attempts, step)
                groups += self._groups(responses, attempts, rewards)
                logged.append(rewards.metrics)
            if sum(map(_has_signal, groups)) >= config.prompts_per_step:
                break
        informative = list(filter(_has_signal, groups))
        # If no group has signal, the first round is still scored, so that its gap is measured.
        kept = (informative if config.resample_rounds and informative else groups)[: config.prompts_per_step]
        everything = list(itertools.chain(*groups))
        metrics = {
            "reward": mean_of_known([sample.reward for sample in everything]),
            "response_length": mean_of_known([len(sample.response) for sample in everything]),
            "truncated_share": mean_of_known([not sample.response.finished for sample in everything]),
            "groups_sampled": len(groups),
            "groups_with_signal": len(informative),
        }
        metrics |= {
            name: mean_of_known([row.get(name, math.nan) for row in logged]) for row in logged for name in row
        }
        return list(itertools.chain(*kept)), metrics

    def rewards(self, attempts: Sequence[Attempt], step: int) -> Rewards:
        """Each rank rewards the groups that it sampled."""
        world = self.engine.world
        share = world.share(len(attempts), self.config.group_size)
        own = attempts[share.start : share.stop]
        parts = world.each(lambda: self._timed_rewards(own, step) if own else {}, RewardError)
        if None in parts:
            raise Abandoned
        return (
            Rewards.joined([Rewards(**part) for part in parts if part])
            if len(parts) > 1
            else Rewards(**parts[0])
        )

    def _timed_rewards(self, attempts: Sequence[Attempt], step: int) -> dict[str, Any] | None:
        """None if they were abandoned."""
        try:
            with time_limit(self.config.reward_timeout, self.stop_requests):
                return vars(self.reward(attempts, step - 1, self.config.steps))
        except OutOfTime:
            raise out_of_time(", ".join(self.config.rewards), self.config.reward_timeout) from None
        except Abandoned:
            return None

    def _groups(
        self, responses: Sequence[Response], attempts: Sequence[Attempt], rewards: Rewards
    ) -> list[list[Sample]]:
        config = self.config
        shaped = torch.tensor(rewards.values, dtype=torch.float64)
        if config.overlong_penalty:
            shaped += overlong_penalty(
                torch.tensor([len(response) for response in responses]), config.max_new_tokens
            )
        advantages = (
            group_advantages(shaped.view(-1, config.group_size), config.scale_advantages).flatten().tolist()
        )
        samples = [
            Sample(
                response,
                attempts[index].text,
                rewards.values[index],
                advantages[index],
                {name: values[index] for name, values in rewards.extras.items() if index < len(values)},
            )
            for index, response in enumerate(responses)
        ]
        return [
            samples[start : start + config.group_size] for start in range(0, len(samples), config.group_size)
        ]
