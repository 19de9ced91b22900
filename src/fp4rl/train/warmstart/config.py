"""The settings of a warm start."""

from dataclasses import dataclass

from fp4rl.arguments import TextOrObject, TextsOrObjects, named_data, named_sets
from fp4rl.errors import UsageError, require_at_least, require_setting
from fp4rl.models.settings import LoRASettings, TrainableModelSettings
from fp4rl.policy import PolicySettings
from fp4rl.policy.optimizer import OptimizerSettings, Schedule
from fp4rl.policy.settings import settings_from
from fp4rl.tasks import PromptSettings
from fp4rl.train.epochs import check_epochs

CHECKED_SAMPLES = 256


@dataclass(frozen=True, kw_only=True)
class WarmStartConfig(OptimizerSettings, PromptSettings, LoRASettings, TrainableModelSettings):
    """Train on solutions or conversations, and write a Hugging Face folder. Without --model, start a small Qwen3."""

    data: TextOrObject | TextsOrObjects | None = None
    """Files, folders or quoted patterns of problems or conversations, or `arithmetic`. A problem without a solution
    is answered with its label. Of a conversation, the assistant's turns are learned, except those in its prompt or
    marked as context."""
    out: str | None = None
    """The new model's folder. It also gets problems.jsonl, the problems that were used, and run/ with the
    metrics and the checkpoints."""
    steps: int = 1000
    epochs: float | None = None
    """In place of --steps: as many steps as it takes to go through the data this many times."""
    batch_size: int = 64
    lr: float = 0.0
    """The learning rate. 0 chooses 1.5e-3 for a fresh model, 2e-5 for a given one and 2e-4 for adapters."""
    warmup_steps: int = 20
    """Steps over which the learning rate rises linearly."""
    decay_steps: int = 0
    """The last steps, over which the learning rate falls linearly towards 0."""
    seed: int = 0
    target_accuracy: float | None = None
    """Stop once this share of sampled answers to the training problems is right."""
    check_every: int = 20
    """Steps between checks of the accuracy."""
    max_problems: int | None = None
    """Use only the first so many problems that meet the length limits."""
    min_solution_tokens: int = 1
    max_solution_tokens: int = 1024
    """Rows whose solution, EOS included, is outside these limits are skipped. All of the assistant's turns count."""
    micro_batch_tokens: int | None = None
    layers: int = 4
    """A fresh model's depth."""
    width: int = 256
    """A fresh model's width."""
    vocab_size: int = 2048
    """The most tokens in a fresh model's tokenizer."""
    experts: int = 0
    """Make the fresh model a mixture of this many experts."""
    experts_per_token: int = 2
    eval_data: TextsOrObjects = ()
    """Held-out sets, whose loss is measured at the start, at the end and every eval_every steps."""
    eval_every: int = 0
    save_every: int = 100
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 1
    resume: bool = False
    """Continue the warm start in `out` from its last checkpoint."""
    resume_if_exists: bool = False
    """Resume if `out` holds a warm start, and start one if not: one command for a job that is requeued."""
    allow_changes: bool = False
    """With resume, accept settings that alter the warm start."""

    def __post_init__(self) -> None:
        for part in (TrainableModelSettings, LoRASettings, PromptSettings, OptimizerSettings):
            part.__post_init__(self)
        object.__setattr__(self, "data", named_data(self.data))
        object.__setattr__(self, "eval_data", named_sets("eval_data", self.eval_data))
        require_at_least(self, 1, "steps", "batch_size", "check_every", "max_problems", "max_solution_tokens")
        require_at_least(self, 1, "micro_batch_tokens", "layers", "experts_per_token", "keep_checkpoints")
        require_at_least(
            self, 0, "lr", "warmup_steps", "decay_steps", "seed", "experts", "eval_every", "save_every"
        )
        check_epochs(self.epochs, self.steps != type(self).steps)
        require_setting(self, "eval_every", not self.eval_every or self.eval_data, "come with --eval-data")
        require_setting(self, "target_accuracy", 0 <= (self.target_accuracy or 0) <= 1, "be from 0 to 1")
        is_given = self.model or self.adapter
        require_setting(self, "lora_rank", is_given or not self.lora_rank, "come with --model, to adapt")
        for field in ("layers", "width", "vocab_size", "experts", "experts_per_token"):
            if is_given and getattr(self, field) != getattr(WarmStartConfig, field):
                raise UsageError(f"{field} shapes a fresh model, but model is set too. Remove one of them.")

    def policy_settings(self) -> PolicySettings:
        return settings_from(self, max_batch=CHECKED_SAMPLES, speculate="off")

    def default_rate(self) -> float:
        if not (self.model or self.adapter):
            return 1.5e-3
        return 2e-4 if self.lora_rank or self.origin(weights=False).adapter else 2e-5

    def schedule(self) -> Schedule:
        return Schedule(self.lr or self.default_rate(), self.steps, self.warmup_steps, self.decay_steps)
