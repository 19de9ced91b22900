"""Sampling answers to problems and grading them."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp4rl.models import Tokenizer
from fp4rl.runs import Response
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import Grade, Prompt
from fp4rl.tasks.rewards import Attempt, grade_attempt

# No training step has this number, so evaluation never shares a random stream with one.
_EVALUATION_STEP = -1


def attempts_of(
    prompts: Sequence[Prompt], responses: Sequence[Response], tokenizer: Tokenizer
) -> list[Attempt]:
    """`responses` holds an equal group for each prompt, in order."""
    group_size = len(responses) // len(prompts)
    token_ids = [response.token_ids.tolist() for response in responses]
    return [
        Attempt(prompts[index // group_size].problem, text, token_ids[index], responses[index].finished)
        for index, text in enumerate(tokenizer.decode(token_ids))
    ]


@dataclass(frozen=True)
class Evaluation:
    attempts: list[Attempt]
    grades: list[Grade]
    samples: int

    @property
    def accuracy(self) -> float:
        return sum(grade.verdict == "correct" for grade in self.grades) / len(self.grades)


def evaluate(
    sampler: Sampler,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    samples: int = 1,
    seed: int = 0,
) -> Evaluation:
    requests = group_requests([prompt.ids for prompt in prompts], samples, seed, _EVALUATION_STEP)
    attempts = attempts_of(prompts, sampler.generate(requests, sampling), tokenizer)
    return Evaluation(attempts, [grade_attempt(attempt) for attempt in attempts], samples)
