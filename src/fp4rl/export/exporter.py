"""Writing a model for other programs, and measuring what the conversion changed."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from fp4rl.backends import Backend
from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError, require, require_at_least, require_choice, require_setting, required
from fp4rl.export.calibration import Calibration, calibrate
from fp4rl.export.gguf_file import check_gguf, read_gguf, write_gguf
from fp4rl.export.merging import Merger
from fp4rl.export.readers import reader_warnings, served_as
from fp4rl.json_files import write_json
from fp4rl.learner import Learner
from fp4rl.models import Decoder, Source, load_model, locate, prompt_room, read_config, save_model
from fp4rl.models.files.calibration import write_calibration
from fp4rl.models.files.checkpoint import stored_recipe
from fp4rl.models.files.identity import identify
from fp4rl.models.files.layouts import as_held, quantizes_inputs, write_layout
from fp4rl.models.files.nvfp4 import DIALECTS
from fp4rl.models.files.static_scales import read_static_scales, static_amax
from fp4rl.models.network.decoder import WeightStorage
from fp4rl.models.settings import ModelSettings
from fp4rl.recipes import BF16, Recipe, get_recipe
from fp4rl.response import Response
from fp4rl.runs.atomic import building_folder, require_unused
from fp4rl.sampler import Sampler, Sampling, group_requests
from fp4rl.tasks import PromptSettings, load_prompts

EXPORT_VERSION = 1
ExportFormat = Literal["compressed-tensors", "modelopt", "bf16", "gguf"]
# One prompt in this many is kept out of calibration, so that the check can see clipping.
_CHECKED_ONE_IN = 4


@dataclass(frozen=True, kw_only=True)
class ExportConfig(PromptSettings, ModelSettings):
    """Write a checkpoint that other programs load."""

    out: str | None = None
    """The new folder."""
    format: ExportFormat = "compressed-tensors"
    """`bf16` holds the sampler's weights decoded. With --recipe bf16, it holds the master weights.
    `gguf` is for llama.cpp."""
    merge: bool = False
    """Add an adapter to its base's weights. Without this, the two go to OUT/base and OUT/adapter."""
    recipe: str = "auto"
    """`auto` is the recipe that the model was trained to sample in, or else nvfp4 (bf16 for --format bf16)."""
    data: str | None = None
    """Prompts for calibrating and checking. A run's own are the default.
    W4A4 needs some, unless it was trained with --static-scales."""
    prompts: int = 32
    max_new_tokens: int = 64
    seed: int = 0

    def __post_init__(self) -> None:
        for part in (ModelSettings, PromptSettings):
            part.__post_init__(self)
        require_choice("format", self.format, get_args(ExportFormat))
        require_at_least(self, 2, "prompts")
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "seed")

    def check_recipe(self, field: str, name: str) -> None:
        if name != "auto":
            get_recipe(name)


def _recipe(config: ExportConfig, source: Source) -> Recipe:
    default = "bf16" if config.format == "bf16" else "nvfp4"
    recipe = config.with_cache((stored_recipe(source.files) or default) if config.recipe == "auto" else None)
    rule = "round its weights to nearest: random rounding would not give the sampler's weights again"
    require(recipe.weight.rounding == "nearest", "recipe", recipe.name, rule)
    return recipe


def _prompts(
    config: ExportConfig, source: Path, tokenizer: Tokenizer, notify: Callable[[str], None]
) -> list[tuple[int, ...]]:
    room = prompt_room(source, config.max_new_tokens)
    if config.data is None:
        notify("Without --data, the check lets the model write from an empty prompt.")
        return [
            ids[:room] or (0,) for ids in tokenizer.encode_prompts([[{"role": "user", "content": ""}]] * 4)
        ]
    prompts = load_prompts(config.load(config.data, False, notify), tokenizer, config, room, notify)
    order = np.random.default_rng(config.seed).permutation(len(prompts))
    return [prompts[index].ids for index in np.resize(order, max(min(config.prompts, len(order)), 2))]


def _logprobs(model: Decoder, responses: Sequence[Response]) -> np.ndarray:
    scored = Learner(model).run(responses).logprobs.cpu().numpy()
    return np.concatenate([row[: len(response)] for row, response in zip(scored, responses, strict=True)])


def _write(
    folder: Path,
    out: Path,
    model: Decoder,
    tokenizer: Tokenizer,
    config: ExportConfig,
    calibration: Calibration,
) -> dict[str, Any]:
    """Into `folder`, which will become `out`. Returns what the record says of an adapter."""
    is_apart = model.lora is not None and not config.merge
    base, merger = (
        folder / "base" if is_apart else folder,
        Merger(model, config.format == "bf16") if config.merge else None,
    )
    base.mkdir(exist_ok=True)
    weight_of = merger.weight_of if merger else as_held
    if config.format == "gguf":
        write_gguf(base, model, tokenizer, weight_of)
    else:
        write_layout(base, model, config.format, calibration.amax, weight_of)
        write_calibration(base, model)
        tokenizer.save(base)
    if is_apart:
        model.base = identify("../base", base)._replace(folder=out / "base")
        save_model(model, tokenizer, folder / "adapter", recipe=stored_recipe(base) or get_recipe("bf16"))
    return {"adapter": "merged", **merger.survival()} if merger else {"adapter": "apart"} if is_apart else {}


def _load_back(
    folder: Path, computes: str, hardware: tuple[torch.device, Backend], storage: WeightStorage
) -> Decoder:
    written = locate(folder)
    recipe = stored_recipe(written.files) or get_recipe("bf16")
    if computes == "W4A16":
        recipe = recipe.replace(activation=BF16)
    return load_model(written, recipe, *hardware, False, storage, static_scales=computes == "W4A4")


def export_model(config: ExportConfig, notify: Callable[[str], None] = print) -> dict[str, Any]:
    """Returns what fp4rl_export.json holds. Master weights are read a tensor at a time, and never all held."""
    out = Path(required("out", config.out)).expanduser().resolve()
    require_unused(out)
    source = config.origin()
    require_setting(
        config, "merge", source.adapter or not config.merge, "be left out for a model without an adapter"
    )
    if config.format == "gguf" and source.adapter and not config.merge:
        raise UsageError("the model has an adapter, but --format gguf writes one model. Add --merge.")
    recipe, tokenizer = _recipe(config, source), Tokenizer.load(source.files)
    hardware = dataclasses.replace(config, exact=config.exact and not recipe.obstacle_to_exactness).hardware()
    empty = Decoder(read_config(source.base), recipe, *hardware)
    read_static_scales(source.files, empty)
    is_w4a4, is_static = config.format in DIALECTS and quantizes_inputs(empty), bool(static_amax(empty))
    calibrates, ways = is_w4a4 and not is_static, served_as(config.format, empty, is_w4a4)
    warnings = (
        check_gguf(empty, tokenizer) if config.format == "gguf" else reader_warnings(config.format, empty)
    )
    for warning in warnings:
        notify(f"Warning: {warning}")
    if calibrates and config.data is None:
        raise UsageError(
            "data is not set, but W4A4 needs prompts to calibrate its activation scales. Add --data."
        )
    requests = group_requests(_prompts(config, source.base, tokenizer, notify), 1, config.seed, 0)
    storage: WeightStorage = "packed" if config.weights != "auto" or hardware[0].type == "cuda" else "auto"

    model = load_model(source, recipe, *hardware, False, storage, trained_scales=is_static)
    sampling = Sampling(config.max_new_tokens, tokenizer.stop_ids if config.data else ())
    responses = Sampler(model, min(len(requests), 256)).generate(requests, sampling)
    checked = responses[::_CHECKED_ONE_IN]
    seen = [response for index, response in enumerate(responses) if index % _CHECKED_ONE_IN]
    calibration = calibrate(model, seen) if is_w4a4 else Calibration({}, {})
    for layer, experts in calibration.idle_experts.items():
        notify(
            f"{layer}: no calibration token chose experts {experts}. They take the scale of the layer's others."
        )
    with building_folder(out) as folder:
        before = _logprobs(model, checked)
        of_adapter = _write(folder, out, model, tokenizer, config, calibration)
        shape, errors = model.config, []
        del model
        for way in ways:
            loaded = (
                read_gguf(folder, shape, *hardware)
                if config.format == "gguf"
                else _load_back(folder, way.computes, hardware, storage)
            )
            gap = np.abs(_logprobs(loaded, checked) - before)
            del loaded
            errors.append({"gap_mean_abs": float(gap.mean()), "gap_max_abs": float(gap.max())})
        record = {
            "format_version": EXPORT_VERSION,
            "format": config.format,
            "recipe": dataclasses.asdict(recipe),
            "calibration_tokens": sum(len(r.prompt_ids) + len(r) - 1 for r in seen) * calibrates,
            "idle_experts": calibration.idle_experts,
            "checked_tokens": len(before),
            **errors[0],
            "served": [way._asdict() | error for way, error in zip(ways, errors, strict=True)],
            "warnings": warnings,
        } | of_adapter
        write_json(folder / "fp4rl_export.json", record)
        require_unused(out)
    return record
