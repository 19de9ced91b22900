"""The settings of a training run."""

from dataclasses import dataclass
from typing import get_args

from fp4rl.arguments import TextOrObject, TextsOrObjects, named_rows, named_sets
from fp4rl.errors import UsageError, require_at_least, require_choice, require_setting
from fp4rl.learner import RecomputeChoice
from fp4rl.models.settings import LoRASettings, ModelSettings
from fp4rl.nn.divergence import Direction
from fp4rl.nn.static_scales import obstacle_to_static_scales
from fp4rl.objectives import LossSettings
from fp4rl.policy.optimizer import OptimizerSettings
from fp4rl.recipes import BF16, Recipe, get_recipe
from fp4rl.runs.sinks import SinkName
from fp4rl.tasks import PromptSettings
from fp4rl.tasks.rewards.settings import RewardSettings
from fp4rl.tasks.rewards.sums import NO_REWARD


@dataclass(frozen=True, kw_only=True)
class _RunSettings:
    data: TextOrObject | None = None
    """A file of problems, `arithmetic`, gym:NAME or hub:OWNER/NAME."""
    out: TextOrObject | None = None
    """The run's folder."""
    sampler_recipe: TextOrObject | None = None
    """The sampler's recipe, if not the learner's. The gap is then not zero."""
    sampler_noise: float = 0.0
    """For experiments: give each of the sampler's weights a fixed Gaussian error, of this size relative to it."""
    static_scales: bool = False
    """Train W4A4 with one activation scale for each layer, as serving engines compute, so that an export is exact."""
    steps: int = 100
    """Each is one rollout, its update and a sync."""
    prompts_per_step: int = 16
    group_size: int = 16
    """Responses for each prompt."""
    max_new_tokens: int = 512
    """In a dialogue, for each turn."""
    temperature: float = 1.0
    """Applies to sampler and learner alike."""
    top_p: float = 1.0
    """Must be 1 in training."""
    top_k: int = 0
    """Must be 0 in training."""
    seed: int = 0
    teacher: TextOrObject | None = None
    """A model with the same vocabulary to learn from, on the student's own responses."""
    teacher_weight: float = 1.0
    """The weight of the KL to the teacher, beside the reward's loss."""
    teacher_kl: Direction = "reverse"
    """`reverse` is KL(student ‖ teacher), which seeks the teacher's modes. `forward` covers all of them."""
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
    routing_replay: bool = False
    """Make the learner use the experts that the sampler chose."""
    micro_batch_tokens: int | None = None
    """Tokens in a micro-batch. By default 4,096 on a CPU, and as many as fit on a GPU."""
    recompute: RecomputeChoice = "auto"
    """What the backward pass makes again instead of keeping. `auto` recomputes only when memory is short."""
    max_batch: int = 256
    """The most responses that are decoded at once."""
    cache_tokens: int | None = None
    """The KV cache's size. By default what a step needs, within free memory."""
    eval_data: TextsOrObjects = ()
    """Sets of problems to evaluate on at the start, at the end and every eval_every steps."""
    eval_every: int = 0
    eval_samples: int = 1
    """Responses for each evaluation problem."""
    eval_temperature: float = 0.0
    """0 is greedy."""
    save_every: int = 50
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    save_rollouts: bool = False
    """Write every response to rollouts.jsonl."""
    layer_stats_every: int = 0
    """Steps between measurements of each layer's quantization error, written to layers.jsonl."""
    sinks: tuple[SinkName, ...] = ()
    """Also send the metrics to these."""
    rank_timeout: float = 1800.0
    """Under torchrun, the seconds that a rank waits for the others."""
    resume: bool = False
    """Continue the run in `out` from its last checkpoint."""
    resume_if_exists: bool = False
    """Resume if `out` holds a run, and start one if not: one command for a job that is requeued."""
    allow_changes: bool = False
    """With resume, accept settings that alter the run."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    OptimizerSettings, LossSettings, RewardSettings, PromptSettings, _RunSettings, LoRASettings, ModelSettings
):
    """Train a language model with GRPO."""

    def __post_init__(self) -> None:
        for part in (
            ModelSettings,
            LoRASettings,
            PromptSettings,
            RewardSettings,
            LossSettings,
            OptimizerSettings,
        ):
            part.__post_init__(self)
        if self.data is not None:
            object.__setattr__(self, "data", named_rows("data", self.data, "train"))
        object.__setattr__(self, "eval_data", named_sets("eval_data", self.eval_data))
        self.choose_reward(*filter(None, [self.data, *self.eval_data]))
        if self.sampler_recipe:
            self.check_recipe("sampler_recipe", self.sampler_recipe)
        require_at_least(
            self, 1, "steps", "prompts_per_step", "max_new_tokens", "updates_per_rollout", "eval_samples"
        )
        require_at_least(self, 1, "micro_batch_tokens", "max_batch", "cache_tokens", "keep_checkpoints")
        require_at_least(self, 0, "seed", "resample_rounds", "eval_every", "eval_temperature", "save_every")
        require_at_least(self, 0, "layer_stats_every")
        require_at_least(self, 1, "rank_timeout")
        require_setting(self, "seed", self.seed < 2**63, "be below 2^63")
        require_at_least(self, 0, "sampler_noise")
        self._check_teacher()
        if self.static_scales:
            self._check_static_scales()
        rule = "be at least 2: advantages compare responses"
        require_setting(self, "group_size", self.group_size >= 2 - (NO_REWARD in self.rewards), rule)
        rule = f"be at most prompts_per_step ({self.prompts_per_step})"
        require_setting(self, "updates_per_rollout", self.updates_per_rollout <= self.prompts_per_step, rule)
        require_setting(
            self, "eval_every", not self.eval_every or bool(self.eval_data), "come with --eval-data"
        )
        rule = "be above 0: greedy responses are all the same and have no gradient"
        require_setting(self, "temperature", 0 < self.temperature < float("inf"), rule)
        for field, neutral in (("top_p", 1), ("top_k", 0)):
            if getattr(self, field) != neutral:
                raise UsageError(
                    f"{field} is {getattr(self, field)}, but training needs {neutral}: a cut distribution would look "
                    f"like a gap. Remove --{field.replace('_', '-')}."
                )

    def _check_static_scales(self) -> None:
        learner, recipe = self.recipes()
        rule = "be left out with --static-scales, where learner and sampler are the one model that is served"
        require_setting(self, "sampler_recipe", learner == recipe, rule)
        require_setting(self, "sampler_noise", not self.sampler_noise, rule)
        parts = [recipe, *(part for _, part in recipe.overrides)]
        quantized = [part for part in parts if (part.activation, part.weight) != (BF16, BF16)] or [recipe]
        if obstacle := next(filter(None, map(obstacle_to_static_scales, quantized)), None):
            raise UsageError(
                f"recipe {recipe.name!r} cannot train with --static-scales: {obstacle}. Use --recipe nvfp4."
            )
        if recipe.kv_cache != "bf16":
            raise UsageError(
                f"kv_cache is {recipe.kv_cache!r}, but --static-scales needs bf16: our other caches scale each token, "
                "and an engine's does not. Add --kv-cache bf16."
            )

    def _check_teacher(self) -> None:
        require_choice("teacher_kl", self.teacher_kl, get_args(Direction))
        require_at_least(self, 0, "teacher_weight")
        for field in ("teacher_weight", "teacher_kl"):
            is_default = getattr(self, field) == getattr(_RunSettings, field)
            require_setting(self, field, self.teacher or is_default, "come with --teacher")
        # Whether an environment has a reward of its own shows only when it is loaded.
        if NO_REWARD in self.rewards and not self.environment:
            self.check_without_reward()

    def check_without_reward(self) -> None:
        rule = "come with --teacher and a --teacher-weight above 0, or there is nothing to learn from"
        require_setting(self, "reward", self.teacher and self.teacher_weight, rule)
        for field in ("resample_rounds", "overlong_penalty"):
            require_setting(self, field, not getattr(self, field), "be left out without a reward")

    @property
    def longest_response(self) -> int:
        """In a dialogue, without the tokens that are inserted."""
        return self.max_new_tokens * (self.max_turns if self.has_dialogues else 1)

    def recipes(self) -> tuple[Recipe, Recipe]:
        """The learner's and the sampler's. The cache is the sampler's, so both carry its format."""
        sampler = self.with_cache(self.sampler_recipe)
        return get_recipe(self.recipe).replace(kv_cache=sampler.kv_cache), sampler
