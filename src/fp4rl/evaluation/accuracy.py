"""Sampling and grading answers, with pass@k and 95% intervals."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fp4rl.chat import Tokenizer
from fp4rl.response import Response
from fp4rl.sampler import Generator, Request, Sampling, group_requests
from fp4rl.tasks import Grade, Prompt
from fp4rl.tasks.grading.answers import is_reasoning
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.built_in import grade_attempts
from fp4rl.tasks.rewards.weighted_sum import mean_of_known

Z_95 = 1.959964
# No training step has this number, so evaluation never shares a random stream with one.
_EVALUATION_STEP = -1
_TOKENS_OF_A_TAG = 16


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson_interval(share: float, count: int) -> list[float]:
    """It stays wide at 0 and 1, and is cautious for scores that are themselves means."""
    pull = Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return [centre - reach if share > 0 else 0.0, centre + reach if share < 1 else 1.0]


def mean_with_interval(
    values: Sequence[float], intervals: Sequence[Sequence[float]]
) -> tuple[float, list[float]]:
    """For independent estimates, each side's distances add in squares."""
    mean = sum(values) / len(values)
    lows = [low for low, _ in intervals]
    highs = [high for _, high in intervals]
    below = math.hypot(*[low - value for low, value in zip(lows, values, strict=True)]) / len(values)
    above = math.hypot(*[high - value for high, value in zip(highs, values, strict=True)]) / len(values)
    lowest = min(lows)
    highest = max(highs)
    return mean, [max(mean - below, min(lowest, 0.0)), min(mean + above, max(highest, 1.0))]


def attempts_of(
    prompts: Sequence[Prompt], responses: Sequence[Response], tokenizer: Tokenizer
) -> list[Attempt]:
    """`responses` holds an equal group for each prompt, in order."""
    group_size = len(responses) // len(prompts)
    endings = tokenizer.decode([prompt.ids[-_TOKENS_OF_A_TAG:] for prompt in prompts], special_tokens=True)
    attempts = []
    for index, response in enumerate(responses):
        group = index // group_size
        token_ids = response.token_ids.tolist()
        # A Policy has decoded its responses already, and a bare Sampler has not.
        text = response.text or tokenizer.response_texts([token_ids])[0]
        opens_reasoning = is_reasoning(endings[group])
        attempts.append(Attempt(prompts[group].problem, text, token_ids, response.finished, opens_reasoning))
    return attempts


@dataclass(frozen=True)
class Evaluation:
    attempts: list[Attempt]
    grades: list[Grade]
    samples: int

    @property
    def accuracy(self) -> float:
        return sum(grade.verdict == "correct" for grade in self.grades) / len(self.grades)

    def right_by_problem(self) -> list[int]:
        return [
            sum(grade.verdict == "correct" for grade in self.grades[start : start + self.samples])
            for start in range(0, len(self.grades), self.samples)
        ]

    def summary(self) -> dict[str, Any]:
        """Intervals count distinct problems, however many samples each has."""
        right = self.right_by_problem()
        tries = sorted({self.samples, *(2**power for power in range(self.samples.bit_length()))})
        passes = {k: sum(pass_at(k, self.samples, count) for count in right) / len(right) for k in tries}
        verdicts = Counter(grade.verdict for grade in self.grades)
        truncated = sum(not attempt.finished for attempt in self.attempts)
        accuracy = verdicts["correct"] / len(self.grades)
        return {
            "problems": len(right),
            "samples": self.samples,
            "accuracy": accuracy,
            "accuracy_interval": wilson_interval(accuracy, len(right)),
            "pass_at_k": passes[self.samples],
            "pass_at_k_interval": wilson_interval(passes[self.samples], len(right)),
            "pass_at": {str(k): share for k, share in passes.items()},
            "correct": verdicts["correct"],
            "wrong": verdicts["wrong"],
            "missing": verdicts["missing"] - truncated,
            "truncated": truncated,
            "timeout": verdicts["timeout"],
        }

    def rows(self) -> Iterator[dict[str, Any]]:
        for index, (attempt, grade) in enumerate(zip(self.attempts, self.grades, strict=True)):
            row = {
                "problem": index // self.samples,
                "sample": index % self.samples,
                "prompt": attempt.problem.messages[-1]["content"],
                "label": attempt.problem.label,
                "text": attempt.text,
                "answer": grade.answer,
                "verdict": grade.verdict if attempt.finished else "truncated",
                "tokens": len(attempt.token_ids),
            }
            if attempt.turns:
                row["messages"] = attempt.messages
            yield row


def _mean_and_interval(values: Sequence[float]) -> tuple[float, list[float]]:
    known = [value for value in values if not math.isnan(value)]
    mean = mean_of_known(known)
    if known and all(0 <= value <= 1 for value in known):
        return mean, wilson_interval(mean, len(known))
    reach = Z_95 * statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else math.nan
    return mean, [mean - reach, mean + reach]


@dataclass(frozen=True)
class RewardedEvaluation(Evaluation):
    """By a user's reward. Its mean stands in the accuracy's place, and a reward of 1 or more counts as correct."""

    rewards: list[float]

    @classmethod
    def of(cls, attempts: list[Attempt], rewards: list[float], samples: int) -> "RewardedEvaluation":
        grades = [Grade("correct" if reward >= 1 else "wrong", None) for reward in rewards]
        return cls(attempts, grades, samples, rewards)

    @property
    def accuracy(self) -> float:
        return float(self.summary()["reward"])

    def summary(self) -> dict[str, Any]:
        starts = range(0, len(self.rewards), self.samples)
        mean, interval = _mean_and_interval(
            [mean_of_known(self.rewards[at : at + self.samples]) for at in starts]
        )
        means = {"reward": mean, "reward_interval": interval, "accuracy": mean, "accuracy_interval": interval}
        return super().summary() | means | {"missing": 0}

    def rows(self) -> Iterator[dict[str, Any]]:
        return (row | {"reward": reward} for row, reward in zip(super().rows(), self.rewards, strict=True))


def judged(
    attempts: list[Attempt], samples: int, strict: bool, reward: Callable[[Sequence[Attempt]], Rewards] | None
) -> Evaluation:
    if reward is None:
        return Evaluation(attempts, grade_attempts(attempts, strict), samples)
    return RewardedEvaluation.of(attempts, reward(attempts).values, samples)


def evaluation_requests(prompts: Sequence[Prompt], samples: int, seed: int) -> list[Request]:
    return group_requests([prompt.ids for prompt in prompts], samples, seed, _EVALUATION_STEP)


def sampled_attempts(
    sampler: Generator,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    samples: int,
    seed: int,
    progress: Callable[[int], None] | None = None,
) -> list[Attempt]:
    requests = evaluation_requests(prompts, samples, seed)
    return attempts_of(prompts, sampler.generate(requests, sampling, progress), tokenizer)


def evaluate(
    sampler: Generator,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    samples: int = 1,
    seed: int = 0,
    strict: bool = False,
    progress: Callable[[int], None] | None = None,
    reward: Callable[[Sequence[Attempt]], Rewards] | None = None,
) -> Evaluation:
    """With `reward`, that judges in the math grader's place."""
    attempts = sampled_attempts(sampler, tokenizer, prompts, sampling, samples, seed, progress)
    return judged(attempts, samples, strict, reward)
