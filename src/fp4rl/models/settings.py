"""The settings that choose a model and its arithmetic, shared by every command that runs one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import torch

from fp4rl.arguments import TextOrObject, plain_values
from fp4rl.backends import Backend, BackendName, default_device, get_backend
from fp4rl.errors import UsageError, require_choice, require_setting
from fp4rl.models.adapters.lora import ExpertAdapters, LoRA
from fp4rl.models.files.checkpoint import load_model, stored_recipe
from fp4rl.models.files.source import Source, locate
from fp4rl.models.network.decoder import Decoder, WeightStorage
from fp4rl.recipes import CacheFormat, Recipe, get_recipe, register_recipe


def absolute(place: str | None) -> str | None:
    """A path that exists, so that it holds from any folder. Anything else, such as a hub id, stays as it is."""
    if place and Path(place).expanduser().exists():
        return str(Path(place).expanduser().resolve())
    return place


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: TextOrObject | None = None
    """A Hugging Face folder or hub id."""
    adapter: TextOrObject | None = None
    """A PEFT adapter's folder, or a LoRA run. Without --model, it lies over the base that it names."""
    recipe: TextOrObject = "nvfp4"
    """The precision recipe; `fp4rl recipes` lists them."""
    kv_cache: CacheFormat | None = None
    """The cache's format, if not the recipe's."""
    exact: bool = True
    """Make each token's result independent of its batch, so that learner and sampler agree to the bit."""
    weights: WeightStorage = "auto"
    """Hold 4-bit weights `packed` (4.5 bits) or `expanded` (faster in large products). `auto` goes by free memory."""
    backend: BackendName = "auto"
    """`auto` is `hopper` on an H100 or H200, `portable` on other NVIDIA cards since the A100, or else `reference`."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""

    def __post_init__(self) -> None:
        plain_values(self)
        for field in ("model", "adapter"):
            if not isinstance(value := getattr(self, field), str | None):
                raise UsageError(
                    f"{field} is a {type(value).__name__}, but must be a folder or a hub id. Save it first."
                )
        for field in ("recipe", "sampler_recipe"):
            if isinstance(value := getattr(self, field, None), Mapping | Recipe):
                object.__setattr__(self, field, register_recipe(value).name)
        require_choice("backend", self.backend, get_args(BackendName))
        require_choice("weights", self.weights, get_args(WeightStorage))
        self.check_recipe("recipe", self.recipe)

    def check_recipe(self, field: str, name: str) -> None:
        try:
            recipe = self.with_cache(name)
        except UsageError as error:
            raise UsageError(str(error).replace("recipe", field, 1)) from None
        if self.exact and recipe.obstacle_to_exactness:
            raise UsageError(
                f"{field} {name!r} cannot run in exact mode: {recipe.obstacle_to_exactness}. Add --no-exact."
            )

    def with_cache(self, name: str | Recipe | None = None) -> Recipe:
        """The given recipe, or this one's own, with the chosen cache format."""
        recipe = get_recipe(name or self.recipe)
        return recipe.replace(kv_cache=self.kv_cache) if self.kv_cache else recipe

    def origin(self, weights: bool = True) -> Source:
        return locate(self.model, self.adapter, weights)

    def hardware(self) -> tuple[torch.device, Backend]:
        device = default_device(self.device)
        if device.type == "cuda":
            # Triton launches on the current device.
            torch.cuda.set_device(device)
        return device, get_backend(self.backend, device, self.exact)


@dataclass(frozen=True, kw_only=True)
class TrainedModelSettings(ModelSettings):
    """For commands that only sample."""

    recipe: TextOrObject = "auto"
    """The precision recipe. `auto` is what an NVFP4 checkpoint or a trained model says of itself, or else bf16."""

    def check_recipe(self, field: str, name: str) -> None:
        if name != "auto":
            super().check_recipe(field, name)

    def load_frozen(self, source: Source) -> Decoder:
        is_own = self.recipe == "auto"
        recipe = self.with_cache(stored_recipe(source.files) or "bf16") if is_own else self.with_cache()
        settings = replace(self, exact=False) if is_own and recipe.obstacle_to_exactness else self
        device, backend = settings.hardware()
        return load_model(source, recipe, device, backend, False, self.weights, static_scales=is_own)


@dataclass(frozen=True, kw_only=True)
class LoRASettings:
    lora_rank: int = 0
    """Freeze the model, and train adapters of this rank. 0 trains all weights, unless the model has an adapter."""
    lora_alpha: float | None = None
    """The update is B·A times alpha / rank. By default 32."""
    lora_targets: tuple[str, ...] = ()
    """Parts of the names of the projections to adapt, such as q_proj, self_attn or experts. By default all."""
    lora_experts: ExpertAdapters = "shared"
    """`shared` experts have the two widest factors in common. `separate` ones take over three times the memory."""

    def __post_init__(self) -> None:
        for field in ("lora_alpha", "lora_targets", "lora_experts"):
            is_default = getattr(self, field) == getattr(LoRASettings, field)
            require_setting(self, field, self.lora_rank or is_default, "come with --lora-rank")
        self.lora()

    def lora(self) -> LoRA | None:
        targets = tuple(word for entry in self.lora_targets for word in entry.replace(",", " ").split())
        return LoRA(self.lora_rank, self.lora_alpha, targets, self.lora_experts) if self.lora_rank else None
