"""The settings of a Policy. Each is also a flag of `fp4rl train`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from fp4rl.arguments import TextOrObject
from fp4rl.errors import UsageError, require_at_least, require_choice, require_setting, suggestion
from fp4rl.learner import RecomputeChoice
from fp4rl.models.settings import LoRASettings, ModelSettings, TrainableModelSettings
from fp4rl.nn.divergence import Direction
from fp4rl.objectives import LossSettings
from fp4rl.objectives.settings import Reduction
from fp4rl.policy.optimizer import OptimizerSettings
from fp4rl.recipes import Recipe, get_recipe
from fp4rl.sampler.settings import SpeculationSettings

HARDWARE_SETTINGS = {
    "device",
    "weights",
    "micro_batch_tokens",
    "recompute",
    "max_batch",
    "cache_tokens",
    "speculate",
}
"""They fit the work to a card, so they may change when it resumes."""


@dataclass(frozen=True, kw_only=True)
class PolicySettings(
    SpeculationSettings, OptimizerSettings, LossSettings, LoRASettings, TrainableModelSettings
):
    sampler_recipe: TextOrObject | None = None
    """The sampler's recipe, if not the learner's. The gap is then not zero."""
    sampler_noise: float = 0.0
    """For experiments: give each of the sampler's weights a fixed Gaussian error, of this size relative to it."""
    reduction: Reduction = "token"
    """`token` weighs all tokens alike, as DAPO does. `constant` divides their sum by a fixed length, as Dr. GRPO does.
    `response` weighs all responses alike, as GRPO's paper does, which punishes a long wrong one less a token."""
    entropy_weight: float = 0.0
    """The weight of a bonus for the mean entropy of a token, which keeps the model exploring."""
    seed: int = 0
    teacher: TextOrObject | None = None
    """A model with the same vocabulary to learn from, on the student's own responses."""
    teacher_weight: float = 1.0
    """The weight of the KL to the teacher, beside the reward's loss."""
    teacher_kl: Direction = "reverse"
    """`reverse` is KL(student ‖ teacher), which seeks the teacher's modes. `forward` covers all of them."""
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

    def __post_init__(self) -> None:
        for part in (
            TrainableModelSettings,
            LoRASettings,
            LossSettings,
            OptimizerSettings,
            SpeculationSettings,
        ):
            part.__post_init__(self)
        if self.sampler_recipe:
            self.check_recipe("sampler_recipe", self.sampler_recipe)
        require_at_least(self, 1, "micro_batch_tokens", "max_batch", "cache_tokens")
        require_at_least(self, 0, "seed", "sampler_noise", "entropy_weight")
        require_setting(self, "seed", self.seed < 2**63, "be below 2^63")
        require_choice("recompute", self.recompute, get_args(RecomputeChoice))
        self._check_teacher()
        if self.static_scales:
            rule = (
                "be left out with --static-scales, where learner and sampler are the one model that is served"
            )
            require_setting(self, "sampler_recipe", self.sampler_recipe in (None, self.recipe), rule)
            require_setting(self, "sampler_noise", not self.sampler_noise, rule)

    def _check_teacher(self) -> None:
        require_choice("teacher_kl", self.teacher_kl, get_args(Direction))
        require_at_least(self, 0, "teacher_weight")
        for field in ("teacher_weight", "teacher_kl"):
            is_default = getattr(self, field) == getattr(PolicySettings, field)
            require_setting(self, field, self.teacher or is_default, "come with --teacher")

    def _sampling_recipe(self) -> str:
        return self.sampler_recipe or self.recipe

    def _can_keep_static_scales(self) -> bool:
        is_one_model = self._sampling_recipe() == self.recipe and not self.sampler_noise
        return is_one_model and super()._can_keep_static_scales()

    def obstacle_to_cuts(self) -> str | None:
        """The flag that keeps the learner from repeating the sampler's top-p or top-k, with the reason."""
        other_logits = "where the learner's logits are not the sampler's, so the sampler's cut does not hold"
        if not self.exact:
            return f"--no-exact, {other_logits}"
        if self._sampling_recipe() != self.recipe:
            return f"--sampler-recipe, {other_logits}"
        if self.sampler_noise:
            return f"--sampler-noise, {other_logits}"
        if self.correction == "score-centering":
            return "--correction score-centering, which needs the log-probs of tokens that are cut"
        return None

    def recipes(self) -> tuple[Recipe, Recipe]:
        """The learner's and the sampler's. The cache is the sampler's, so both carry its format."""
        sampler = self.with_cache(self.sampler_recipe)
        return get_recipe(self.recipe).replace(kv_cache=sampler.kv_cache), sampler

    @property
    def learns_without_advantages(self) -> bool:
        """Whether the loss has a KL or entropy term, which gives every response a gradient."""
        return bool(self.kl_weight or self.entropy_weight or (self.teacher and self.teacher_weight))


def settings_from(config: ModelSettings, **changes: Any) -> PolicySettings:
    """The fields that a command's settings share with a Policy's, with `changes` on top."""
    names = [field.name for field in dataclasses.fields(PolicySettings)]
    shared = {name: getattr(config, name) for name in names if name in vars(config)}
    return PolicySettings(**(shared | changes))


def changed_settings(settings: PolicySettings, changes: Mapping[str, Any]) -> PolicySettings:
    names = [field.name for field in dataclasses.fields(PolicySettings)]
    for name in changes:
        if name not in names:
            verb = {"lr": "optim_step", "temperature": "sample", "max_new_tokens": "sample"}.get(name)
            fix = f" Give it to {verb}()." if verb else suggestion(name, names)
            raise UsageError(f"a Policy has no setting {name!r}.{fix}")
    return dataclasses.replace(settings, **changes)
