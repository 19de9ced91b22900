"""The settings that choose a model and its arithmetic, shared by every command that runs one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, get_args

import torch

from fp4rl.arguments import TextOrObject, plain_values
from fp4rl.backends import Backend, BackendName, default_device, get_backend
from fp4rl.errors import UsageError, require_choice, require_setting
from fp4rl.models.adapters.lora import ExpertAdapters, LoRA
from fp4rl.models.automatic import (
    default_recipe,
    name_of_stored,
    obstacle_to_static_training,
    static_recipe_near,
)
from fp4rl.models.files.checkpoint import load_model, stored_recipe
from fp4rl.models.files.hub import read_config
from fp4rl.models.files.key_bias import key_biases, with_accurate_cache
from fp4rl.models.files.nvfp4 import is_nvfp4_checkpoint
from fp4rl.models.files.source import Source, locate
from fp4rl.models.files.static_scales import SCALES_FILE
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
    allow_other_base: bool = False
    """Put --adapter on a --model that is not its own base, and was not prepared or exported from that."""
    recipe: TextOrObject = "nvfp4"
    """The precision recipe; `fp4rl recipes` lists them."""
    kv_cache: CacheFormat | None = None
    """The cache's format. By default the recipe's, or bf16 for keys with a large bias, as Qwen2 has."""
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

    def with_accurate_cache(self, name: str | None = None, weights: bool = True) -> Self:
        """With `kv_cache` set, if it was not: to the recipe's, unless that would spoil the model's keys."""
        if self.kv_cache:
            return self
        recipe = get_recipe(name or self.recipe)
        if recipe.kv_cache != "bf16" and (self.model or self.adapter):
            folder = self.origin(weights=False).base
            if weights and key_biases(read_config(folder)):
                folder = self.origin().base
            recipe = with_accurate_cache(recipe, folder)
        return replace(self, kv_cache=recipe.kv_cache)

    def origin(self, weights: bool = True) -> Source:
        return locate(self.model, self.adapter, weights)._replace(allows_other_base=self.allow_other_base)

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
        if is_own:
            recipe = self.with_cache(stored_recipe(source.files) or "bf16")
        elif self.kv_cache:
            recipe = self.with_cache()
        else:
            recipe = with_accurate_cache(self.with_cache(), source.base)
        settings = replace(self, exact=False) if is_own and recipe.obstacle_to_exactness else self
        device, backend = settings.hardware()
        return load_model(source, recipe, device, backend, False, self.weights, static_scales=is_own)


@dataclass(frozen=True, kw_only=True)
class TrainableModelSettings(ModelSettings):
    """For commands that change the weights. chosen() fills in what the user left open."""

    recipe: TextOrObject = "auto"
    """The precision recipe; `fp4rl recipes` lists them. `auto` is the model's own if it has one, nvfp4 with
    --static-scales, or else nvfp4-hopper-w4a8 (nvfp4-w4a16 on cards without FP8)."""
    static_scales: bool | None = None
    """Train W4A4 with one activation scale for each layer, as serving engines compute, so that an export is exact.
    By default, a model that has such scales keeps them."""

    def __post_init__(self) -> None:
        ModelSettings.__post_init__(self)
        if self.static_scales:
            self._check_static_scales()

    def check_recipe(self, field: str, name: str) -> None:
        if (field, name) != ("recipe", "auto"):
            super().check_recipe(field, name)

    def _check_static_scales(self) -> None:
        recipe = self.with_cache("nvfp4" if self.recipe == "auto" else self.recipe)
        if obstacle := obstacle_to_static_training(recipe):
            raise UsageError(
                f"recipe {recipe.name!r} cannot train with --static-scales: {obstacle}. Use --recipe nvfp4 or "
                "nvfp4-mixed."
            )
        if recipe.kv_cache != "bf16":
            raise UsageError(
                f"kv_cache is {recipe.kv_cache!r}, but --static-scales needs bf16: our other caches scale each token, "
                "and an engine's does not. Add --kv-cache bf16."
            )

    def chosen(self, weights: bool = True) -> Self:
        """With a recipe's name, a cache, and static scales on or off. Without `weights`, none are downloaded."""
        settings = self._with_recipe(weights) if self.recipe == "auto" else self
        settings = settings.with_accurate_cache(settings._sampling_recipe(), weights)
        if settings.static_scales is None:
            has_scales = (
                bool(self.model or self.adapter) and (self.origin(False).files / SCALES_FILE).exists()
            )
            return replace(settings, static_scales=has_scales and settings._can_keep_static_scales())
        return settings

    def _sampling_recipe(self) -> str:
        return self.recipe

    def _can_keep_static_scales(self) -> bool:
        return self.kv_cache == "bf16" and not obstacle_to_static_training(self.with_cache())

    def _own_recipe(self, weights: bool) -> Recipe | None:
        if not (self.model or self.adapter):
            return None
        source = self.origin(weights=False)
        if weights and is_nvfp4_checkpoint(source.base):
            source = self.origin()
        own = stored_recipe(source.files)
        return own and with_accurate_cache(own, source.base)

    def _with_recipe(self, weights: bool) -> Self:
        own = self._own_recipe(weights)
        if self.static_scales and (own is None or obstacle_to_static_training(own)):
            return replace(self, recipe=static_recipe_near(own))
        if own is None:
            return replace(self, recipe=default_recipe(self.hardware()[0]))
        cache = "bf16" if self.static_scales else own.kv_cache
        # The cache is the sampler's, which may have a recipe of its own.
        own_cache = cache if self._sampling_recipe() == "auto" else None
        return replace(self, recipe=name_of_stored(own), kv_cache=self.kv_cache or own_cache)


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
