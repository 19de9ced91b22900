"""The settings of a training run."""

import math
from dataclasses import dataclass
from typing import Any, get_args

from fp4rl.arguments import TextOrObject, TextsOrObjects, named_data, named_sets
from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.objectives.advantages import Baseline
from fp4rl.objectives.settings import CORRECTION_OPTIONS, LOSSES
from fp4rl.policy import PolicySettings
from fp4rl.policy.optimizer import Schedule
from fp4rl.policy.ranks.world import RANK_TIMEOUT
from fp4rl.policy.settings import settings_from
from fp4rl.preparation.automatic import PrepareChoice
from fp4rl.runs.sinks import SinkName
from fp4rl.tasks import PromptSettings
from fp4rl.tasks.data.sources import source_list
from fp4rl.tasks.rewards.built_in import NO_REWARD
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.train.epochs import check_epochs

SHORTEST_CHOSEN_LENGTH = 512
AUTOMATIC = {
    "recipe": "auto",
    "static_scales": None,
    "prepare": "auto",
    "lr": None,
    "warmup_steps": None,
    "decay_steps": None,
    "max_new_tokens": None,
}
"""The values with which a config leaves a setting for the run to choose."""
FIRST_DEFAULTS: dict[str, Any] = {
    "recipe": "nvfp4",
    "static_scales": False,
    "prepare": "none",
    "lr": 1e-6,
    "warmup_steps": 0,
    "decay_steps": 0,
    "max_new_tokens": 512,
    "prompts_per_step": 16,
    "group_size": 16,
    "reduction": "response",
}
"""What version 1 of run folders and study results means where it leaves a setting out."""
# A trial of fewer steps runs at the full rate throughout.
_FEWEST_SCHEDULED_STEPS = 10
_MOST_WARMUP_STEPS = 5
_MOST_DECAY_STEPS = 20
_LEAST_EVALUATION_BATCH = 256


def default_warmup_steps(steps: int) -> int:
    return min(steps // _FEWEST_SCHEDULED_STEPS, _MOST_WARMUP_STEPS)


def default_decay_steps(steps: int) -> int:
    return min(steps // 3, _MOST_DECAY_STEPS) if steps >= _FEWEST_SCHEDULED_STEPS else 0


@dataclass(frozen=True, kw_only=True)
class _RunSettings:
    data: TextOrObject | TextsOrObjects | None = None
    """One source of problems or several: a file, a folder or a quoted pattern of shards, `arithmetic`, gym:NAME or
    hub:OWNER/NAME."""
    data_weights: tuple[float, ...] = ()
    """Each source's share of the prompts, whatever its size. By default the sources are one pool."""
    epochs: float | None = None
    """In place of --steps: as many steps as it takes to draw this many times the number of prompts."""
    skip_solved: bool = False
    """A prompt whose whole group was right sits out its next 1, 3 and then 7 turns, until it is failed again."""
    out: TextOrObject | None = None
    """The run's folder."""
    steps: int = 100
    """Each is one rollout, its update and a sync."""
    prepare: PrepareChoice = "auto"
    """Win back what rounding to four bits loses, before the first step. `quick` calibrates and compensates, and
    `full` also distils. `auto` prepares a model that is not used to four bits, and distils for W4A4."""
    lr: float | None = None
    """The learning rate. By default 1e-5 up to 2B weights, 3e-6 up to 4B and 1e-6 above, or ten times that with
    adapters."""
    warmup_steps: int | None = None
    """Steps over which the learning rate rises linearly. By default 5, or fewer in a short run."""
    decay_steps: int | None = None
    """The last steps, over which the learning rate falls linearly towards 0. By default 20, or fewer in a short run."""
    prompts_per_step: int = 32
    group_size: int = 8
    """Responses for each prompt."""
    max_new_tokens: int | None = None
    """In a dialogue, for each turn. By default it is chosen from the model's first samples."""
    temperature: float = 1.0
    """Applies to sampler and learner alike."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that together have this probability. The learner makes the same cut."""
    top_k: int = 0
    """Sample from this many likeliest tokens, before top_p. 0 keeps all."""
    baseline: Baseline = "mean"
    """What an advantage subtracts from its reward: the group's mean, or as in RLOO that of the group's others."""
    scale_advantages: bool = True
    """Divide advantages by their group's standard deviation. Dr. GRPO does not."""
    resample_rounds: int = 0
    """DAPO's dynamic sampling: drop groups whose rewards are all equal, and sample again up to this often."""
    overlong_penalty: bool = False
    """DAPO's length penalty, which falls to -1 over the last fifth of max_new_tokens."""
    mask_truncated: bool = False
    """Leave responses that hit the length limit out of the loss."""
    updates_per_rollout: int = 1
    """Optimizer steps for each rollout, each on its own share of the groups."""
    eval_data: TextsOrObjects = ()
    """Sets of problems to evaluate on at the start, at the end and every eval_every steps."""
    eval_every: int = 0
    eval_samples: int = 1
    """Responses for each evaluation problem."""
    eval_temperature: float = 0.0
    """0 is greedy."""
    keep_best: bool = False
    """Keep the weights with the best held-out score in best/. Without --eval-every, each checkpoint is evaluated."""
    save_every: int = 50
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    save_rollouts: bool = False
    """Write every response to rollouts.jsonl."""
    layer_stats_every: int = 0
    """Steps between measurements of each layer's quantization error, written to layers.jsonl."""
    sinks: tuple[SinkName, ...] = ()
    """Also send the metrics to these."""
    rank_timeout: float = RANK_TIMEOUT
    """Under torchrun, the seconds that a rank waits for the others."""
    resume: bool = False
    """Continue the run in `out` from its last checkpoint."""
    resume_if_exists: bool = False
    """Resume if `out` holds a run, and start one if not: one command for a job that is requeued."""
    allow_changes: bool = False
    """With resume, accept settings that alter the run."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RewardSettings, PromptSettings, _RunSettings, PolicySettings):
    """Train a language model with GRPO."""

    def __post_init__(self) -> None:
        for part in (PolicySettings, PromptSettings, RewardSettings):
            part.__post_init__(self)
        object.__setattr__(self, "data", named_data(self.data))
        object.__setattr__(self, "eval_data", named_sets("eval_data", self.eval_data))
        self.choose_reward(*source_list(self.data), *self.eval_data)
        require_at_least(self, 1, "steps", "prompts_per_step", "max_new_tokens", "updates_per_rollout")
        require_at_least(self, 1, "eval_samples", "keep_checkpoints", "rank_timeout")
        require_at_least(self, 0, "lr", "warmup_steps", "decay_steps", "resample_rounds")
        require_at_least(self, 0, "eval_every", "eval_temperature", "save_every", "layer_stats_every")
        require_choice("prepare", self.prepare, get_args(PrepareChoice))
        require_choice("baseline", self.baseline, get_args(Baseline))
        has_reward = NO_REWARD not in self.rewards
        # Whether an environment has a reward of its own shows only when it is loaded.
        if not has_reward and not self.environment:
            self.check_without_reward()
        smallest_group = 2 if has_reward else 1
        rule = "be at least 2: advantages compare responses"
        require_setting(self, "group_size", self.group_size >= smallest_group, rule)
        rule = f"be at most prompts_per_step ({self.prompts_per_step})"
        require_setting(self, "updates_per_rollout", self.updates_per_rollout <= self.prompts_per_step, rule)
        require_setting(self, "eval_every", not self.eval_every or self.eval_data, "come with --eval-data")
        require_setting(self, "keep_best", not self.keep_best or self.eval_data, "come with --eval-data")
        rule = "come with --eval-every or --save-every, or only the last step would be evaluated"
        require_setting(self, "keep_best", not self.keep_best or self.steps_between_evaluations, rule)
        self._check_data()
        self._check_sampling()
        self._check_options_of_losses()

    def _check_data(self) -> None:
        if self.data_weights != ():
            sources = source_list(self.data)
            are_positive = isinstance(self.data_weights, tuple) and all(
                isinstance(weight, int | float) and 0 < weight < math.inf for weight in self.data_weights
            )
            require_setting(self, "data_weights", are_positive, "be a list of numbers above 0")
            require_setting(self, "data_weights", len(sources) > 1, "come with several sources in --data")
            rule = f"be one for each of the {len(sources)} sources. A pattern is one source only in quotes"
            require_setting(self, "data_weights", len(self.data_weights) == len(sources), rule)
        check_epochs(self.epochs, self.steps != type(self).steps)
        for field in ("epochs", "skip_solved"):
            require_setting(self, field, self.data or not getattr(self, field), "come with --data")

    def _check_options_of_losses(self) -> None:
        """A run has one loss, so an option of another would be ignored."""
        losses_by_option = {
            "clip_low": ("grpo", "gspo"),
            "clip_high": ("grpo", "gspo"),
            "cispo_cap": ("cispo",),
            **dict.fromkeys((*CORRECTION_OPTIONS, "calibrate_gate"), LOSSES),
        }
        for field, losses in losses_by_option.items():
            is_default = getattr(self, field) == getattr(TrainConfig, field)
            rule = f"come with --loss {' or '.join(losses)}"
            require_setting(self, field, is_default or self.loss in losses, rule)

    def _check_sampling(self) -> None:
        rule = "be above 0: greedy responses are all the same and have no gradient"
        require_setting(self, "temperature", 0 < self.temperature < float("inf"), rule)
        require_setting(self, "top_p", 0 < self.top_p <= 1, "be above 0 and at most 1")
        rule = "be at least 2, or 0 to keep all tokens: a single token has no gradient"
        require_setting(self, "top_k", self.top_k == 0 or self.top_k >= 2, rule)
        obstacle = self.obstacle_to_cuts()
        if self.updates_per_rollout > 1:
            obstacle = (
                "--updates-per-rollout above 1, where the weights change, so the sampler's cut does not hold"
            )
        for field, neutral in (("top_p", 1), ("top_k", 0)):
            if obstacle:
                require_setting(self, field, getattr(self, field) == neutral, f"be {neutral} with {obstacle}")

    def check_without_reward(self) -> None:
        rule = "come with --teacher and a --teacher-weight above 0, or there is nothing to learn from"
        require_setting(self, "reward", self.teacher and self.teacher_weight, rule)
        for field in ("resample_rounds", "overlong_penalty", "skip_solved"):
            require_setting(self, field, not getattr(self, field), "be left out without a reward")

    @property
    def steps_between_evaluations(self) -> int:
        """0 if only the start and the end are evaluated."""
        return self.eval_every or (self.save_every if self.keep_best else 0)

    @property
    def length_limit(self) -> int:
        """max_new_tokens, or until that is chosen, the least that it will be if the model has room."""
        return self.max_new_tokens or SHORTEST_CHOSEN_LENGTH

    @property
    def longest_response(self) -> int:
        """In a dialogue, without the tokens that are inserted."""
        turns = self.max_turns if self.has_dialogues else 1
        return self.length_limit * turns

    def schedule(self) -> Schedule:
        assert self.lr is not None, "the default rate follows the model, so resolved() chooses it"
        warmup = default_warmup_steps(self.steps) if self.warmup_steps is None else self.warmup_steps
        decay = default_decay_steps(self.steps) if self.decay_steps is None else self.decay_steps
        return Schedule(self.lr, self.steps, warmup, decay)

    def policy_settings(self) -> PolicySettings:
        """The policy's part alone. Its sampler gets no more rows than the run can fill."""
        responses = self.prompts_per_step * self.group_size
        if self.eval_data:
            responses = max(responses, _LEAST_EVALUATION_BATCH)
        return settings_from(self, max_batch=min(self.max_batch, responses))
