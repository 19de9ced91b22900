"""One model on several sets of problems."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fp4rl.arguments import TextOrObject, TextsOrObjects, named_sets
from fp4rl.dialogues.runner import Dialogues
from fp4rl.errors import UsageError, require_at_least, require_setting, required
from fp4rl.evaluation.accuracy import (
    Evaluation,
    evaluation_requests,
    judged,
    mean_with_interval,
    sampled_attempts,
)
from fp4rl.models import Decoder, prompt_room
from fp4rl.models.settings import TrainedModelSettings
from fp4rl.sampler import Sampler, Sampling
from fp4rl.sampler.settings import SpeculationSettings
from fp4rl.sampler.stops import stop_texts
from fp4rl.tasks import Prompt, PromptSettings, load_prompts
from fp4rl.tasks.rewards.attempts import Attempt, Rewards
from fp4rl.tasks.rewards.built_in import GRADERS, NO_REWARD
from fp4rl.tasks.rewards.settings import AUTO, RewardSettings
from fp4rl.tasks.task import Task

_RESPONSES_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SpeculationSettings, RewardSettings, PromptSettings, TrainedModelSettings):
    """Measure accuracy on sets of problems."""

    data: TextsOrObjects = ()
    """Each is a set with a score of its own: a file, a folder or a quoted pattern of shards, `arithmetic`,
    gym:NAME[@test], or hub:OWNER/NAME[:CONFIG][@SPLIT]."""
    samples: int = 1
    """Responses for each problem: the k of pass@k."""
    temperature: float = 0.7
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    max_new_tokens: int = 1024
    max_problems: int | None = None
    """Draw at most this many problems from each set, by the seed."""
    grader: Literal["math", "dapo"] = "math"
    """`dapo` is DAPO's strict rule."""
    reward: TextOrObject | TextsOrObjects = AUTO
    """Score with these rewards, as in train. On the command line, a run's own are the default."""
    seed: int = 0
    max_batch: int = 256
    """The most responses that are decoded at once."""

    def __post_init__(self) -> None:
        for part in (TrainedModelSettings, PromptSettings, RewardSettings, SpeculationSettings):
            part.__post_init__(self)
        object.__setattr__(self, "data", named_sets("data", self.data))
        self.choose_reward(*self.data)
        require_at_least(self, 1, "samples", "max_problems", "max_batch")
        require_at_least(self, 0, "seed")
        require_setting(self, "data", len(set(self.data)) == len(self.data), "name each set once")
        require_setting(self, "samples", self.temperature > 0 or self.samples == 1, "be 1 at temperature 0")
        require_setting(self, "reward", NO_REWARD not in self.rewards, "give a score")
        require_setting(
            self, "grader", self.grader == "math" or self.reward in GRADERS, "be left out beside --reward"
        )
        self.sampling()

    def sampling(self, stop_ids: tuple[int, ...] = ()) -> Sampling:
        return Sampling(self.max_new_tokens, stop_ids, self.temperature, self.top_p, self.top_k)


class Suite:
    """Construction checks and loads everything."""

    def __init__(
        self, config: EvalConfig, notify: Callable[[str], None] = print, model: Decoder | None = None
    ) -> None:
        """A `model` that is given is evaluated as it is. The one that `config` names then lends only its tokenizer."""
        self.config = config
        required("model", config.model or config.adapter)
        if not config.data:
            raise UsageError("data is not set, but this command needs it. Add --data.")
        task = Task(config, notify)
        self.task = task
        self.reward = task.reward
        sets = {name: task.load(config, name) for name in config.data}
        source = config.origin()
        self.tokenizer = source.load_tokenizer()
        room = prompt_room(source.base, config.max_new_tokens)
        self.prompts: dict[str, list[Prompt]] = {}
        for name, data in sets.items():
            prompts = load_prompts(
                data, self.tokenizer, config, room, notify, self.reward.is_graded, task.schemas
            )
            self.prompts[name] = self._drawn(prompts)
        self._dialogues = Dialogues(task, self.tokenizer, config, room) if task.host else None
        self.model = model or config.load_frozen(source)
        self.responses = config.samples * sum(map(len, self.prompts.values()))

    def _drawn(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        order = np.random.default_rng(self.config.seed).permutation(len(prompts))
        return [prompts[index] for index in sorted(order[: self.config.max_problems])]

    def _attempts(self, progress: Callable[[int], None] | None) -> list[Attempt]:
        config = self.config
        sampler = Sampler(self.model, min(config.max_batch, self.responses), speculate=config.speculate)
        sampling = config.sampling(self.tokenizer.stop_ids)
        sampling = replace(sampling, stop_texts=stop_texts(config.stop_texts(), self.tokenizer))
        # All sets at once, so that the batch stays full while one set's last responses end.
        everything = [prompt for prompts in self.prompts.values() for prompt in prompts]
        if self._dialogues is None:
            return sampled_attempts(
                sampler, self.tokenizer, everything, sampling, config.samples, config.seed, progress
            )
        requests = evaluation_requests(everything, config.samples, config.seed)
        return [
            each.attempt
            for each in self._dialogues.play(sampler, everything, requests, sampling, progress=progress)
        ]

    def run(self, progress: Callable[[int], None] | None = None) -> Iterator[tuple[str, Evaluation]]:
        config = self.config
        is_strict = "dapo" in (config.grader, *self.reward.names)
        reward = self._rewards if self.reward.replaces_grader else None
        try:
            attempts = self._attempts(progress)
            start = 0
            for name, prompts in self.prompts.items():
                end = start + len(prompts) * config.samples
                yield name, judged(attempts[start:end], config.samples, is_strict, reward)
                start = end
        finally:
            self.task.close()

    def _rewards(self, attempts: Sequence[Attempt]) -> Rewards:
        """In calls about as large as a training step's, for which the time limit is meant."""
        size = self.config.samples * max(_RESPONSES_AT_ONCE // self.config.samples, 1)
        return Rewards.joined(
            [self.reward(attempts[at : at + size], 0, 0) for at in range(0, len(attempts), size)]
        )


def mean_across_sets(summaries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Each set counts the same, whatever its size."""
    names = ["accuracy", "pass_at_k"]
    if "reward" in summaries[0]:
        names.append("reward")
    means: dict[str, Any] = {}
    for name in names:
        values = [summary[name] for summary in summaries]
        intervals = [summary[f"{name}_interval"] for summary in summaries]
        means[name], means[f"{name}_interval"] = mean_with_interval(values, intervals)
    return means
