"""Reading and writing Hugging Face model folders."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Backend, Quantized, default_device
from fp4rl.errors import UsageError, require
from fp4rl.models.calibration_file import read_calibration, write_calibration
from fp4rl.models.config import ModelConfig
from fp4rl.models.decoder import Decoder, WeightStorage
from fp4rl.models.finding import find_model, read_config
from fp4rl.models.naming import pieces, projection_names
from fp4rl.models.nvfp4_files import NVFP4Reader, open_weights
from fp4rl.models.tensor_files import TensorReader, read_json, write_json, write_tensors
from fp4rl.models.tokenizer import Tokenizer
from fp4rl.recipes import Recipe, RecipeLike, get_recipe

_RECIPE_FILE, _RECIPE_VERSION = "fp4rl_recipe.json", 1


def read_parameters(reader: TensorReader, model: Decoder, suffix: str = "") -> Iterator[tuple[str, Tensor]]:
    """One FP32 tensor on the model's device for each of its parameters, fused as the decoder holds them."""
    for name, parameter in list(model.named_parameters()):
        fused = torch.empty(parameter.shape, dtype=torch.float32, device=model.device)
        for piece in pieces(model.config, name, parameter.shape, reader.files):
            stored = reader.read(piece.name + suffix, fused[piece.place].shape)
            if stored.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
                raise UsageError(
                    f"{piece.name} in {reader.folder} is {stored.dtype}, but comes without its scales."
                )
            fused[piece.place] = stored.to(model.device)
        if not fused.isfinite().all():
            raise UsageError(
                f"{name}{suffix} in {reader.folder} holds NaN or infinity. Use another checkpoint."
            )
        yield name, fused


def split_parameters(
    config: ModelConfig, tensors: Iterable[tuple[str, Tensor]], suffix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """The inverse of read_parameters."""
    for name, tensor in tensors:
        for piece in pieces(config, name, tensor.shape):
            yield piece.name + suffix, tensor[piece.place]


def refuse_unused_tensors(reader: TensorReader, model: Decoder) -> None:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    used = {piece.name for name in shapes for piece in pieces(model.config, name, shapes[name], reader.files)}
    # Some checkpoints repeat a tied head, and old ones store the rotary frequencies.
    harmless = ("lm_head.weight", "inv_freq")
    unused = [name for name in reader.files if name not in used and not name.endswith(harmless)]
    if unused:
        raise UsageError(
            f"{reader.folder} holds {len(unused)} tensors that a {model.config.model_type} model with its "
            f"config.json does not have, such as {unused[0]}."
        )


def _places(model: Decoder, layer: str, reader: TensorReader) -> dict[str, tuple[int | slice, ...]]:
    name = f"{layer}.weight"
    return dict(pieces(model.config, name, model.get_parameter(name).shape, reader.files))


def _is_stored_in_nvfp4(model: Decoder, layer: str, reader: NVFP4Reader) -> bool:
    return all(name in reader.quantized for name in _places(model, layer, reader))


def stored_recipe(folder: Path) -> Recipe | None:
    """The precision of an NVFP4 checkpoint, or the one that a model of ours last sampled in."""
    reader = open_weights(folder)
    if isinstance(reader, NVFP4Reader):
        model = Decoder(read_config(folder), "bf16", torch.device("cpu"))
        kept = {
            part: "bf16"
            for name, layer in model.quantized_layers()
            for part in projection_names(name, layer)
            if not _is_stored_in_nvfp4(model, name, reader)
        }
        base = "nvfp4" if reader.quantizes_inputs else "nvfp4-w4a16"
        cache = "fp8" if reader.fp8_cache else "bf16"
        return get_recipe({"base": base, "name": f"{base}-as-stored", "overrides": kept, "kv_cache": cache})
    if not (folder / _RECIPE_FILE).exists():
        return None
    stored = read_json(folder / _RECIPE_FILE)
    version = stored.get("format_version")
    field = f"the format_version of {folder / _RECIPE_FILE}"
    require(version == _RECIPE_VERSION, field, version, "be 1. Upgrade fp4rl")
    return get_recipe(stored.get("recipe", ""))


def _keep_stored_codes(model: Decoder, reader: NVFP4Reader, static_scales: bool) -> None:
    """Quantizing decoded weights again can choose other scales, so nearest-scale layers take the file's own."""
    for name, layer in model.quantized_layers():
        if layer.recipe.weight == get_recipe("nvfp4").weight and _is_stored_in_nvfp4(model, name, reader):
            places = _places(model, name, reader)
            stored = reader.fused(places, layer.weight.shape)
            layer.store.hold(Quantized(*(part if part is None else part.to(model.device) for part in stored)))
            if static_scales and reader.quantizes_inputs:
                layer.store.input_amax = reader.input_amax(list(places)).to(model.device)


def load_model(
    model: str | Path,
    recipe: RecipeLike = "nvfp4",
    device: torch.device | None = None,
    backend: Backend | None = None,
    trainable: bool = True,
    storage: WeightStorage = "auto",
    *,
    static_scales: bool = False,
) -> Decoder:
    """Unless `trainable`, each tensor is quantized as it is read and no master weights are kept.

    An NVFP4 checkpoint's decoded weights become the masters. Its activation scales apply with `static_scales`.
    """
    require(
        not (trainable and static_scales), "static_scales", static_scales, "be false for a trainable model"
    )
    folder = find_model(model)
    decoder = Decoder(read_config(folder), recipe, device or default_device(), backend)
    decoder.choose_storage(storage, trainable)
    reader = open_weights(folder)
    refuse_unused_tensors(reader, decoder)
    read_calibration(folder, decoder)
    for name, master in read_parameters(reader, decoder):
        decoder.set_parameter(name, master, trainable)
    if isinstance(reader, NVFP4Reader) and not trainable:
        _keep_stored_codes(decoder, reader, static_scales)
    return decoder


def write_config(folder: Path, config: ModelConfig, **changes: Any) -> None:
    outdated = ("torch_dtype", "auto_map", "quantization_config")
    write_json(
        folder / "config.json", {k: v for k, v in config.source.items() if k not in outdated} | changes
    )


def save_model(
    model: Decoder,
    tokenizer: Tokenizer,
    folder: Path,
    masters: Iterable[tuple[str, Tensor]] | None = None,
    recipe: Recipe | None = None,
) -> None:
    """Writes the master weights in FP32: BF16 would lose small updates and change their FP4 codes.

    `masters` and `recipe` replace the model's own, where those are sharded or its sampler has another.
    """
    model.require_masters("saving the model")
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(
        folder, split_parameters(model.config, model.named_parameters() if masters is None else masters)
    )
    write_config(folder, model.config, dtype="float32")
    stored = {"format_version": _RECIPE_VERSION, "recipe": dataclasses.asdict(recipe or model.recipe)}
    write_json(folder / _RECIPE_FILE, stored)
    write_calibration(folder, model)
    tokenizer.save(folder)
