"""Collecting a step's problems, responses, rewards and advantages."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fp4rl.dialogues.dialogue import COUNTS, Episode
from fp4rl.evaluation import attempts_of
from fp4rl.evaluation.accuracy import evaluation_requests, judged, sampled_attempts
from fp4rl.objectives import group_advantages, overlong_penalty
from fp4rl.policy import Policy
from fp4rl.response import Response
from fp4rl.runs.clock import Clock
from fp4rl.runs.interrupts import Abandoned, OutOfTime, time_limit
from fp4rl.runs.reproducibility import seeded
from fp4rl.sampler import Request, Sampling
from fp4rl.tasks import Prompt, RewardError
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.functions import out_of_time
from fp4rl.tasks.rewards.weighted_sum import mean_of_known
from fp4rl.train.config import TrainConfig
from fp4rl.train.drawing import Drawing, has_signal
from fp4rl.train.inputs import Inputs
from fp4rl.train.shared_dialogues import play_on_all_ranks
from fp4rl.train.step import Sample


def training_sampling(policy: Policy, config: TrainConfig, max_new_tokens: int) -> Sampling:
    return policy.sampling(
        max_new_tokens, config.temperature, config.stop_texts(), config.top_p, config.top_k
    )


class Collector:
    def __init__(self, policy: Policy, config: TrainConfig, inputs: Inputs) -> None:
        self.policy = policy
        self.config = config
        self.tokenizer = inputs.tokenizer
        self.prompts = inputs.prompts
        self.reward = inputs.reward
        self.dialogues = inputs.dialogues
        self.drawing = Drawing(config, inputs)
        self.stop_requests: Sequence[int] = ()
        """Once this holds anything, slow rewards and tools are abandoned."""

    def collect(self, step: int, clock: Clock) -> tuple[list[Sample], dict[str, Any]]:
        """The samples to learn from, and metrics over everything that was sampled."""
        config = self.config
        groups: list[list[Sample]] = []
        logged: list[dict[str, float]] = []
        counts = Counter[str]()
        for _ in range(1 + config.resample_rounds):
            drawn = self.drawing.order.take(config.prompts_per_step)
            episodes = self._rollout([self.prompts[index] for index in drawn], step, clock)
            with clock.phase("reward"):
                rewards = self.rewards([episode.attempt for episode in episodes], step)
                new_groups = self._groups(episodes, rewards)
                self.drawing.observe(drawn, new_groups)
                groups += new_groups
                logged.append(rewards.metrics)
            for episode in episodes:
                counts.update(episode.counts)
            if sum(map(has_signal, groups)) >= config.prompts_per_step:
                break
        informative = list(filter(has_signal, groups))
        # If no group has signal, the first round is still scored, so that its gap is measured.
        kept = informative if config.resample_rounds and informative else groups
        everything = list(itertools.chain(*groups))
        metrics = {
            "reward": mean_of_known([sample.reward for sample in everything]),
            "response_length": mean_of_known([sample.response.sampled_count for sample in everything]),
            "truncated_share": mean_of_known([not sample.response.finished for sample in everything]),
            "groups_sampled": len(groups),
            "groups_with_signal": len(informative),
            "tokens_per_pass": self.policy.sampler.tokens_per_pass,
            **self.drawing.take_metrics(),
        }
        for name in itertools.chain(*logged):
            metrics[name] = mean_of_known([row.get(name, math.nan) for row in logged])
        if self.dialogues:
            metrics |= {name: counts[name] / len(everything) for name in COUNTS}
        return list(itertools.chain(*kept[: config.prompts_per_step])), metrics

    def _rollout(self, prompts: Sequence[Prompt], step: int, clock: Clock) -> list[Episode]:
        config = self.config
        ids = [prompt.ids for prompt in prompts]
        with clock.phase("rollout"), seeded(config.seed, step, "rollout"):
            if self.dialogues:
                requests = self.policy.requests(ids, config.group_size)
                return self._play(
                    prompts, requests, training_sampling(self.policy, config, config.length_limit), step
                )
            responses = self.policy.sample(
                ids,
                config.group_size,
                config.length_limit,
                config.temperature,
                top_p=config.top_p,
                top_k=config.top_k,
                stop=config.stop_texts(),
            )
        with clock.phase("reward"):
            attempts = attempts_of(prompts, responses, self.tokenizer)
        return [
            Episode(r, attempt, Counter(), len(r)) for r, attempt in zip(responses, attempts, strict=True)
        ]

    def _play(
        self, prompts: Sequence[Prompt], requests: Sequence[Request], sampling: Sampling, step: int
    ) -> list[Episode]:
        assert self.dialogues is not None
        steps = (step - 1, self.config.steps)
        episodes = play_on_all_ranks(
            self.dialogues, self.policy, prompts, requests, sampling, steps, self.stop_requests
        )
        responses = self.policy.labelled([episode.response for episode in episodes], sampling)
        return [
            episode._replace(response=response) for episode, response in zip(episodes, responses, strict=True)
        ]

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, progress: Callable[[int], None] | None = None
    ) -> list[Response]:
        """For evaluation. Ranks split the requests as rewards() splits their results."""
        return self.policy.generate(requests, sampling, self.config.group_size, progress)

    def held_out_score(self, prompts: Sequence[Prompt], step: int, by_reward: bool) -> float:
        """The math grader's accuracy, or the mean reward."""
        config = self.config
        sampling = self.policy.sampling(config.length_limit, config.eval_temperature, config.stop_texts())
        samples = config.eval_samples
        size = samples * max(config.prompts_per_step * config.group_size // samples, 1)

        def rewards(attempts: Sequence[Attempt]) -> Rewards:
            """A step's worth at a time, for which the time limit is meant."""
            parts = [self.rewards(attempts[at : at + size], step) for at in range(0, len(attempts), size)]
            return Rewards.joined(parts)

        if self.dialogues:
            requests = evaluation_requests(prompts, samples, config.seed)
            attempts = [episode.attempt for episode in self._play(prompts, requests, sampling, step)]
        else:
            attempts = sampled_attempts(self, self.tokenizer, prompts, sampling, samples, config.seed)
        return judged(attempts, samples, config.reward == "dapo", rewards if by_reward else None).accuracy

    def rewards(self, attempts: Sequence[Attempt], step: int) -> Rewards:
        """Each rank rewards the groups that it sampled."""
        world = self.policy.world
        share = world.share(len(attempts), self.config.group_size)
        own = attempts[share.start : share.stop]
        parts = world.each(lambda: self._timed_rewards(own, step) if own else {}, RewardError)
        if None in parts:
            raise Abandoned
        if len(parts) == 1:
            return Rewards(**parts[0])
        return Rewards.joined([Rewards(**part) for part in parts if part])

    def _timed_rewards(self, attempts: Sequence[Attempt], step: int) -> dict[str, Any] | None:
        """None if they were abandoned."""
        try:
            with time_limit(self.config.reward_timeout, self.stop_requests):
                return vars(self.reward(attempts, step - 1, self.config.steps))
        except OutOfTime:
            raise out_of_time(", ".join(self.config.rewards), self.config.reward_timeout) from None
        except Abandoned:
            return None

    def _groups(self, episodes: Sequence[Episode], rewards: Rewards) -> list[list[Sample]]:
        config = self.config
        size = config.group_size
        shaped = torch.tensor(rewards.values, dtype=torch.float64)
        if config.overlong_penalty:
            lengths = torch.tensor([episode.longest_turn for episode in episodes])
            shaped += overlong_penalty(lengths, config.length_limit)
        by_group = group_advantages(shaped.view(-1, size), config.scale_advantages, config.baseline)
        advantages = by_group.flatten().tolist()
        samples = [
            Sample(
                response=episode.response,
                reward=rewards.values[index],
                advantage=advantages[index],
                extras={
                    name: values[index] for name, values in rewards.extras.items() if index < len(values)
                },
                attempt=episode.attempt,
                rewards={name: values[index] for name, values in rewards.parts.items()},
            )
            for index, episode in enumerate(episodes)
        ]
        return [samples[start : start + size] for start in range(0, len(samples), size)]
