"""The settings of an export."""

from dataclasses import dataclass
from typing import Literal, get_args

from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.models.settings import ModelSettings
from fp4rl.preparation.automatic import PrepareChoice
from fp4rl.recipes import get_recipe
from fp4rl.tasks import PromptSettings

ExportFormat = Literal["auto", "compressed-tensors", "modelopt", "bf16", "gguf"]


@dataclass(frozen=True, kw_only=True)
class ExportConfig(PromptSettings, ModelSettings):
    """Write a checkpoint that other programs load."""

    out: str | None = None
    """The new folder."""
    format: ExportFormat = "auto"
    """`auto` is bf16 with --merge, modelopt for experts, and else compressed-tensors. `bf16` holds the sampler's
    weights decoded, or with --recipe bf16 the master weights. `gguf` is for llama.cpp."""
    merge: bool = False
    """Add an adapter to its base's weights, in BF16 unless --format is compressed-tensors or modelopt. Without this,
    the two go to OUT/base and OUT/adapter."""
    allow_lossy_merge: bool = False
    """Merge even if rounding loses over half of the adapter's update, or adds more noise than the update's size."""
    recipe: str = "auto"
    """`auto` is the recipe that the model was trained to sample in, or else nvfp4 (bf16 for a BF16 export)."""
    prepare: PrepareChoice = "auto"
    """As in train: `auto` prepares a model that is new to four bits, if there is --data."""
    data: str | tuple[str, ...] | None = None
    """Prompts for calibrating and checking. A run's own are the default.
    W4A4 needs some, unless it was trained with --static-scales."""
    prompts: int = 32
    max_new_tokens: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        for part in (ModelSettings, PromptSettings):
            part.__post_init__(self)
        require_choice("format", self.format, get_args(ExportFormat))
        require_choice("prepare", self.prepare, get_args(PrepareChoice))
        require_setting(self, "prepare", self.data or self.prepare in ("auto", "none"), "come with --data")
        require_setting(
            self, "allow_lossy_merge", self.merge or not self.allow_lossy_merge, "come with --merge"
        )
        require_at_least(self, 2, "prompts")
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "seed")

    def check_recipe(self, field: str, name: str) -> None:
        if name != "auto":
            get_recipe(name)
