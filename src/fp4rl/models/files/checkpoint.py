"""Reading and writing Hugging Face model folders."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Backend, default_device
from fp4rl.chat import Tokenizer
from fp4rl.errors import require
from fp4rl.json_files import read_json, write_json
from fp4rl.models.adapters.files import read_adapter, write_adapter
from fp4rl.models.adapters.lora import LoRA
from fp4rl.models.architecture.config import ModelConfig
from fp4rl.models.files.calibration import CALIBRATION_FILE, read_calibration, write_calibration
from fp4rl.models.files.carried import Carried
from fp4rl.models.files.drafter import find_drafter
from fp4rl.models.files.hub import ADAPTER_FILE, has_weights, read_config, warn_of_bound
from fp4rl.models.files.identity import ORIGINAL_KEY
from fp4rl.models.files.kept_bases import kept
from fp4rl.models.files.key_bias import with_accurate_cache
from fp4rl.models.files.naming import projection_names
from fp4rl.models.files.nvfp4 import NVFP4Reader, is_nvfp4_checkpoint, open_weights, stated_quantization
from fp4rl.models.files.parameters import (
    config_of_weights,
    read_parameter,
    refuse_unused_tensors,
    split_parameters,
)
from fp4rl.models.files.schemes import Scheme
from fp4rl.models.files.source import Source, locate
from fp4rl.models.files.static_scales import read_static_scales, write_static_scales
from fp4rl.models.files.stored_codes import hold_stored_codes, layers_to_keep, recipe_as_stored
from fp4rl.models.files.tensors import write_tensors
from fp4rl.models.network.decoder import Decoder, WeightStorage
from fp4rl.recipes import Recipe, RecipeLike, get_recipe
from fp4rl.recipes.assignment import is_in_mlp
from fp4rl.recipes.recipe import NON_MLP

_RECIPE_FILE = "fp4rl_recipe.json"
_RECIPE_VERSION = 1


def _recipe_of_checkpoint(folder: Path) -> Recipe:
    """Without the weights, as in a dry run, FP8 is taken to lie outside the MLPs, and no layer to be BF16."""
    stated = stated_quantization(folder)
    assert stated is not None
    base = get_recipe("nvfp4" if Scheme.W4A4 in stated.schemes else "nvfp4-w4a16")
    outside_mlps = get_recipe("fp8") if stated.has_fp8_layers else base
    overrides: dict[str, Recipe] = {}
    if has_weights(folder):
        reader = NVFP4Reader(folder, stated)
        config = read_config(folder)
        for name in config.projections:
            own = recipe_as_stored(config, name, reader)
            if own != (base if is_in_mlp(name) else outside_mlps):
                overrides |= dict.fromkeys(projection_names(config, name), own)
    name = f"{base.name}-as-stored"
    if stated.has_fp8_layers:
        overrides[NON_MLP] = outside_mlps
        name = f"{base.name}-mixed-as-stored"
    cache = "fp8" if stated.fp8_cache else "bf16"
    return get_recipe({"base": base, "name": name, "overrides": overrides, "kv_cache": cache})


def stored_recipe(folder: Path) -> Recipe | None:
    """The one that a model of ours last sampled in, or else the precision of an NVFP4 checkpoint."""
    path = folder / _RECIPE_FILE
    if path.exists():
        stored = read_json(path)
        version = stored.get("format_version")
        require(version == _RECIPE_VERSION, f"the format_version of {path}", version, "be 1. Upgrade fp4rl")
        return get_recipe(stored.get("recipe", ""))
    if (folder / ADAPTER_FILE).exists() or not is_nvfp4_checkpoint(folder):
        return None
    return _recipe_of_checkpoint(folder)


def write_recipe(folder: Path, recipe: Recipe) -> None:
    record = {"format_version": _RECIPE_VERSION, "recipe": dataclasses.asdict(recipe)}
    write_json(folder / _RECIPE_FILE, record)


def read_weights(
    folder: Path, model: Decoder, trainable: bool, storage: WeightStorage, static_scales: bool = False
) -> None:
    """Fills an empty decoder, a tensor at a time. The weights under adapters are frozen."""
    trainable = trainable and model.lora is None
    model.choose_storage(storage, trainable)
    reader = open_weights(folder)
    refuse_unused_tensors(reader, model)
    model.carried = Carried.read(reader)
    kept = []
    if isinstance(reader, NVFP4Reader) and not trainable:
        kept = layers_to_keep(model, reader, whatever_the_rule=model.lora is not None)
        for name in kept:
            hold_stored_codes(model, name, reader, static_scales)
    for name in list(model.base_parameters()):
        if name.removesuffix(".weight") not in kept:
            model.set_parameter(name, read_parameter(reader, model, name), trainable)


def load_model(
    model: str | Path | Source,
    recipe: RecipeLike = "nvfp4",
    device: torch.device | None = None,
    backend: Backend | None = None,
    trainable: bool = True,
    storage: WeightStorage = "auto",
    *,
    static_scales: bool = False,
    lora: LoRA | None = None,
    seed: int = 0,
    trained_scales: bool = True,
) -> Decoder:
    """Unless `trainable`, each tensor is quantized as it is read and no master weights are kept.

    An NVFP4 checkpoint's decoded weights become the masters. Its activation scales apply with `static_scales`.
    Those that a model was trained with apply unless it is `trainable`, or `trained_scales` is false.
    A model that has an adapter, or gets a new one from `lora` and `seed`, trains nothing else.
    A recipe that is given by name gets a BF16 cache if the model's keys need one. Any other is taken as it is.
    """
    if trainable:
        require(not static_scales, "static_scales", static_scales, "be false for a trainable model")
    source = model if isinstance(model, Source) else locate(model)
    if isinstance(recipe, str):
        recipe = with_accurate_cache(get_recipe(recipe), source.base)
    decoder = Decoder(config_of_weights(source.base), recipe, device or default_device(), backend)
    warn_of_bound(decoder.config)
    if source.adapter:
        read_adapter(source.adapter, decoder, lora)
    elif lora:
        decoder.add_adapters(lora, seed)
    if decoder.lora:
        decoder.base = kept(source.identified()) if trainable else source.identified()
        decoder.requires_grad_(trainable)
    read_calibration(source.files if (source.files / CALIBRATION_FILE).exists() else source.base, decoder)
    decoder.drafter_file = find_drafter(source.files)
    read_weights(source.base, decoder, trainable, storage, static_scales)
    if trained_scales and not trainable:
        read_static_scales(source.files, decoder)
    return decoder


def write_config(folder: Path, config: ModelConfig, **changes: Any) -> None:
    outdated = ("torch_dtype", "auto_map", "quantization_config", ORIGINAL_KEY)
    kept = {key: value for key, value in config.source.items() if key not in outdated}
    write_json(folder / "config.json", kept | config.older_spellings() | changes)


def save_model(
    model: Decoder,
    tokenizer: Tokenizer,
    folder: Path,
    masters: Iterable[tuple[str, Tensor]] | None = None,
    recipe: Recipe | None = None,
    *,
    compact: bool = False,
) -> None:
    """Writes the master weights in FP32: BF16 would lose small updates and change their FP4 codes.

    `masters` and `recipe` replace the model's own, where those are sharded or its sampler has another.
    Of a model with adapters it writes those alone, for PEFT unless `compact`.
    """
    if model.lora is None and masters is None:
        model.require_masters("saving the model")
    folder.mkdir(parents=True, exist_ok=True)
    if model.lora is None:
        whole = model.named_parameters() if masters is None else masters
        write_tensors(
            folder, itertools.chain(split_parameters(model.config, whole), model.carried.tensors.items())
        )
        model.carried.write_files(folder)
        write_config(folder, model.config, dtype="float32")
    else:
        write_adapter(folder, model, compact)
    write_recipe(folder, recipe or model.recipe)
    write_calibration(folder, model)
    write_static_scales(folder, model)
    tokenizer.save(folder)
