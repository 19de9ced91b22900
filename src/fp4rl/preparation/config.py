"""The settings of a preparation."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from fp4rl.arguments import TextOrObject, TextsOrObjects, named_data
from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.learner import RecomputeChoice
from fp4rl.models import read_config
from fp4rl.models.settings import LoRASettings, TrainableModelSettings
from fp4rl.policy import PolicySettings
from fp4rl.policy.optimizer import Schedule, default_rate
from fp4rl.policy.settings import settings_from
from fp4rl.recipes import get_recipe
from fp4rl.sampler.settings import SpeculationSettings
from fp4rl.tasks import PromptSettings

When = Literal["auto", "always", "never"]
_MOST_SAMPLES = 256


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(SpeculationSettings, PromptSettings, LoRASettings, TrainableModelSettings):
    """Turn a pretrained model into a good start for a 4-bit recipe."""

    data: TextOrObject | TextsOrObjects | None = None
    """Prompts like those of your task, from one source or several. They need no labels."""
    out: str | None = None
    """The new model's folder."""
    problems: int = 4096
    """The most prompts to learn from. An eighth as many, and at most 256, are held out to measure on."""
    samples: int = 2
    """The BF16 model's responses to each prompt, for distillation."""
    max_new_tokens: int = 512
    distill_steps: int = 200
    """0 only calibrates."""
    compensate: When = "auto"
    """Move the weights so that their rounding errors cancel, without training. `auto` does so before distilling."""
    batch_size: int = 64
    """Responses in a step of distillation."""
    lr: float | None = None
    """The highest learning rate: by default that of `train` for this model. It rises briefly, then falls to 0."""
    seed: int = 0
    micro_batch_tokens: int | None = None
    """Tokens in a micro-batch. By default 4,096 on a CPU, and as many as fit on a GPU."""
    recompute: RecomputeChoice = "auto"
    """What the backward pass makes again instead of keeping."""
    max_batch: int = 1024
    """The most responses that are decoded at once."""
    cache_tokens: int | None = None
    """The KV cache's size. By default what sampling needs, within free memory."""
    save_every: int = 100
    """Steps between checkpoints, which lie in OUT.unfinished until the end."""
    resume: bool = False
    """Continue a preparation that was interrupted."""

    def __post_init__(self) -> None:
        for part in (TrainableModelSettings, LoRASettings, PromptSettings, SpeculationSettings):
            part.__post_init__(self)
        object.__setattr__(self, "data", named_data(self.data))
        require_at_least(self, 1, "problems", "samples", "batch_size", "max_new_tokens", "max_batch")
        require_at_least(self, 0, "distill_steps", "lr", "save_every")
        rule = f"be at most {_MOST_SAMPLES}. For more responses, raise --problems"
        require_setting(self, "samples", self.samples <= _MOST_SAMPLES, rule)
        require_choice("compensate", self.compensate, get_args(When))
        rule = "be a quantized one: in bf16 there is nothing to prepare for"
        require_setting(
            self, "recipe", self.recipe == "auto" or self.with_cache() != get_recipe("bf16"), rule
        )
        self.distillation()

    def chosen(self, weights: bool = True) -> Self:
        """Also with a learning rate."""
        config = super().chosen(weights)
        if config.lr is not None:
            return config
        shape = read_config(config.origin(weights=False).base)
        return replace(config, lr=default_rate(shape, has_adapters=bool(config.lora_rank)))

    @property
    def compensates(self) -> bool:
        if self.compensate == "auto":
            return self.distill_steps > 0
        return self.compensate == "always"

    def distillation(self) -> PolicySettings:
        """The student's. Its only loss is the KL from the teacher, on the teacher's responses."""
        return settings_from(
            self,
            # The student never samples, so its sampler needs no buffers.
            max_batch=1,
            speculate="off",
            teacher=self.model or "the model",
            teacher_kl="forward",
            correction="none",
            reduction="token",
            beta2=0.95,
            weight_decay=0.0,
        )

    def schedule(self) -> Schedule:
        assert self.lr is not None, "the default rate follows the model, so chosen() chooses it"
        warmup = self.distill_steps // 20
        return Schedule(self.lr, self.distill_steps, warmup, self.distill_steps - warmup)
