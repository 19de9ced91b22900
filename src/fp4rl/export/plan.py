"""Everything about an export that can be decided, or refused, before any weight is read."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fp4rl.backends import Backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require, require_setting
from fp4rl.export.config import ExportConfig
from fp4rl.export.gguf_file import check_gguf
from fp4rl.export.mixed_layout import FP8_STATIC, W4A4, algorithms
from fp4rl.export.readers import (
    Served,
    adapter_warnings,
    reader_warnings,
    refused_by_vllm,
    safe_format,
    served_as,
)
from fp4rl.models import Decoder, Source, read_config
from fp4rl.models.adapters.files import read_adapter
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.files.static_scales import read_static_scales, static_amax
from fp4rl.models.network.decoder import WeightStorage
from fp4rl.preparation.automatic import is_due
from fp4rl.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Plan:
    source: Source
    tokenizer: Tokenizer
    recipe: Recipe
    format: str
    """Never `auto`."""
    decodes: bool
    """Whether the weights are written in BF16, whatever the recipe holds them in."""
    algorithms: dict[str, str]
    """How each quantized projection is written. Empty outside the NVFP4 dialects."""
    has_static_scales: bool
    prepares: bool
    served: list[Served]
    warnings: list[str]
    device: torch.device
    backend: Backend
    storage: WeightStorage

    @property
    def is_w4a4(self) -> bool:
        return W4A4 in self.algorithms.values()

    @property
    def is_mixed(self) -> bool:
        return len(set(self.algorithms.values())) > 1

    @property
    def with_input_scales(self) -> set[str]:
        return {name for name, algorithm in self.algorithms.items() if algorithm in (W4A4, FP8_STATIC)}

    @property
    def calibrates(self) -> bool:
        return bool(self.with_input_scales) and not self.has_static_scales


def _check_merging(config: ExportConfig, source: Source) -> None:
    rule = "be left out for a model without an adapter"
    require_setting(config, "merge", source.adapter or not config.merge, rule)
    if config.format == "gguf" and source.adapter and not config.merge:
        raise UsageError("the model has an adapter, but --format gguf writes one model. Add --merge.")


def _asks_for_bf16(config: ExportConfig) -> bool:
    if config.merge:
        return config.format not in DIALECTS
    return config.format == "bf16"


def _recipe(config: ExportConfig, source: Source) -> Recipe:
    if config.recipe == "auto":
        default = "bf16" if _asks_for_bf16(config) else "nvfp4"
        recipe = config.with_cache(stored_recipe(source.files) or default)
    else:
        recipe = config.with_accurate_cache().with_cache()
    rule = "round its weights to nearest: random rounding would not give the sampler's weights again"
    require(recipe.weight.rounding == "nearest", "recipe", recipe.name, rule)
    return recipe


def _format(config: ExportConfig, empty: Decoder, notify: Callable[[str], None]) -> str:
    if config.format != "auto":
        return config.format
    if config.merge:
        return "bf16"
    if part := refused_by_vllm(empty):
        notify(f"vLLM does not read {part}, so the weights are decoded. --format modelopt keeps four bits.")
    return safe_format(empty)


def _prepares(config: ExportConfig, source: Source, recipe: Recipe, notify: Callable[[str], None]) -> bool:
    if source.adapter:
        rule = "be left out for a model with an adapter"
        require_setting(config, "prepare", config.prepare in ("auto", "none"), rule)
        return False
    if not is_due(config.prepare, source, recipe):
        return False
    if config.data is None:
        notify(
            "The weights are merely rounded. With --data they would be prepared, and lose much less accuracy."
        )
    return config.data is not None


def plan_export(config: ExportConfig, notify: Callable[[str], None]) -> Plan:
    source = config.origin()
    _check_merging(config, source)
    recipe = _recipe(config, source)
    tokenizer = source.load_tokenizer()
    exact = config.exact and not recipe.obstacle_to_exactness
    device, backend = dataclasses.replace(config, exact=exact).hardware()
    shape = read_config(source.base)
    empty = Decoder(shape, recipe, device, backend)
    read_static_scales(source.files, empty)
    if source.adapter and not config.merge:
        read_adapter(source.adapter, empty)

    form = _format(config, empty, notify)
    decodes = form == "bf16" or _asks_for_bf16(config)
    by_layer = algorithms(empty, form) if form in DIALECTS else {}
    if form == "gguf":
        written = Decoder(shape, "bf16", device, backend) if decodes else empty
        warnings = check_gguf(written, tokenizer)
    else:
        warnings = reader_warnings(form, empty) + adapter_warnings(empty)
    for warning in warnings:
        notify(f"Warning: {warning}")

    plan = Plan(
        source=source,
        tokenizer=tokenizer,
        recipe=recipe,
        format=form,
        decodes=decodes,
        algorithms=by_layer,
        has_static_scales=bool(static_amax(empty)),
        prepares=_prepares(config, source, recipe, notify),
        served=served_as(form, empty, decodes, W4A4 in by_layer.values()),
        warnings=warnings,
        device=device,
        backend=backend,
        storage="packed" if config.weights != "auto" or device.type == "cuda" else "auto",
    )
    if plan.calibrates and config.data is None:
        needs = "W4A4" if plan.is_w4a4 else "FP8 in ModelOpt's dialect"
        raise UsageError(
            f"data is not set, but {needs} needs prompts to calibrate its activation scales. Add --data."
        )
    return plan
