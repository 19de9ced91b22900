"""Collecting a step's problems, responses, rewards and advantages."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fp4rl.chat import Tokenizer
from fp4rl.dialogues.dialogue import COUNTS, Played
from fp4rl.dialogues.runner import Dialogues
from fp4rl.evaluation import attempts_of
from fp4rl.evaluation.accuracy import evaluation_requests, judged, sampled_attempts
from fp4rl.objectives import group_advantages, overlong_penalty
from fp4rl.runs.clock import Clock
from fp4rl.runs.interrupts import Abandoned, OutOfTime, time_limit
from fp4rl.sampler import Request, Sampling, group_requests
from fp4rl.tasks import Prompt, Reward, RewardError
from fp4rl.tasks.data.order import DataOrder
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.process import out_of_time
from fp4rl.tasks.rewards.sums import mean_of_known
from fp4rl.train.loop.batch import Sample
from fp4rl.train.loop.dialogues import play_shared
from fp4rl.train.loop.engine import Engine, seeded

_SCALING_PROMPTS = 32


def _has_signal(group: Sequence[Sample]) -> bool:
    return any(sample.advantage for sample in group)


class Collector:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        reward: Reward,
        dialogues: Dialogues | None = None,
    ) -> None:
        self.engine, self.config, self.dialogues = engine, engine.config, dialogues
        self.tokenizer, self.prompts, self.reward = tokenizer, prompts, reward
        self.order = DataOrder(len(prompts), self.config.seed)
        self.stop_requests: Sequence[int] = ()
        """Once this holds anything, slow rewards and tools are abandoned."""
        if engine.scales:
            first = DataOrder(len(prompts), self.config.seed).take(min(len(prompts), _SCALING_PROMPTS))
            engine.scales.start([prompts[index].ids for index in first])

    def collect(self, step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        """The samples to learn from, and metrics over everything that was sampled."""
        config = self.config
        seen: Counter[tuple[int, ...]] = Counter()
        groups: list[list[Sample]] = []
        logged: list[dict[str, float]] = []
        counts = Counter[str]()
        for _ in range(1 + config.resample_rounds):
            prompts = [self.prompts[index] for index in self.order.take(config.prompts_per_step)]
            played = self._rollout(prompts, step, seen, clock)
            with clock.phase("reward"):
                rewards = self.rewards([each.attempt for each in played], step)
                groups += self._groups(played, rewards)
                logged.append(rewards.metrics)
            counts = sum((each.counts for each in played), counts)
            if sum(map(_has_signal, groups)) >= config.prompts_per_step:
                break
        informative = list(filter(_has_signal, groups))
        # If no group has signal, the first round is still scored, so that its gap is measured.
        kept = (informative if config.resample_rounds and informative else groups)[: config.prompts_per_step]
        everything = list(itertools.chain(*groups))
        metrics = {
            "reward": mean_of_known([sample.reward for sample in everything]),
            "response_length": mean_of_known([sample.response.sampled_count for sample in everything]),
            "truncated_share": mean_of_known([not sample.response.finished for sample in everything]),
            "groups_sampled": len(groups),
            "groups_with_signal": len(informative),
        }
        metrics |= {
            name: mean_of_known([row.get(name, math.nan) for row in logged]) for row in logged for name in row
        }
        if self.dialogues:
            metrics |= {name: counts[name] / len(everything) for name in COUNTS}
        return list(itertools.chain(*kept)), metrics

    def _rollout(
        self, prompts: Sequence[Prompt], step: int, seen: Counter[tuple[int, ...]], clock: Clock
    ) -> list[Played]:
        config, ids = self.config, [prompt.ids for prompt in prompts]
        if self.dialogues:
            requests = group_requests(ids, config.group_size, config.seed, step, seen)
            with clock.phase("rollout"), seeded(config.seed, step, "rollout"):
                return self._play(self.dialogues, prompts, requests, self.engine.sampling, step)
        with clock.phase("rollout"):
            responses = self.engine.rollout(ids, step, seen)
        with clock.phase("reward"):
            attempts = attempts_of(prompts, responses, self.tokenizer)
        return [Played(r, attempt, Counter(), len(r)) for r, attempt in zip(responses, attempts, strict=True)]

    def _play(
        self,
        dialogues: Dialogues,
        prompts: Sequence[Prompt],
        requests: Sequence[Request],
        sampling: Sampling,
        step: int,
    ) -> list[Played]:
        return play_shared(dialogues, self.engine, prompts, requests, sampling, step, self.stop_requests)

    def held_out_score(self, prompts: Sequence[Prompt], step: int, by_reward: bool) -> float:
        """The math grader's accuracy, or the mean reward."""
        config, generator = self.config, self.engine.generator
        sampling = dataclasses.replace(self.engine.sampling, temperature=config.eval_temperature)
        samples, seed = config.eval_samples, config.seed
        size = samples * max(config.prompts_per_step * config.group_size // samples, 1)

        def rewards(attempts: Sequence[Attempt]) -> Rewards:
            """A step's worth at a time, for which the time limit is meant."""
            return Rewards.joined(
                [self.rewards(attempts[at : at + size], step) for at in range(0, len(attempts), size)]
            )

        if self.dialogues:
            requests = evaluation_requests(prompts, samples, seed)
            attempts = [
                each.attempt for each in self._play(self.dialogues, prompts, requests, sampling, step)
            ]
        else:
            attempts = sampled_attempts(generator, self.tokenizer, prompts, sampling, samples, seed)
        return judged(attempts, samples, config.reward == "dapo", rewards if by_reward else None).accuracy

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

    def _groups(self, played: Sequence[Played], rewards: Rewards) -> list[list[Sample]]:
        config = self.config
        shaped = torch.tensor(rewards.values, dtype=torch.float64)
        if config.overlong_penalty:
            shaped += overlong_penalty(
                torch.tensor([each.longest_turn for each in played]), config.max_new_tokens
            )
        advantages = (
            group_advantages(shaped.view(-1, config.group_size), config.scale_advantages).flatten().tolist()
        )
        samples = [
            Sample(
                response,
                self.tokenizer.response_texts([attempt.token_ids])[0] if attempt.turns else attempt.text,
                rewards.values[index],
                advantages[index],
                {name: values[index] for name, values in rewards.extras.items() if index < len(values)},
                attempt,
                {name: values[index] for name, values in rewards.parts.items()},
            )
            for index, (response, attempt, *_) in enumerate(played)
        ]
        return [
            samples[start : start + config.group_size] for start in range(0, len(samples), config.group_size)
        ]
