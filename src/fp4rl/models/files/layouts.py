"""A decoder's tensors and settings as other programs expect to find them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.errors import UsageError
from fp4rl.formats.elements import E4M3
from fp4rl.formats.nvfp4 import NVFP4Tensor
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.json_files import write_json
from fp4rl.models.files.checkpoint import write_config
from fp4rl.models.files.naming import experts_module, pieces, pieces_by_expert
from fp4rl.models.files.nvfp4 import DIALECTS, FP8_EXACT_LIFT, MODELOPT_FILE
from fp4rl.models.files.tensors import write_tensors
from fp4rl.models.network.decoder import Decoder
from fp4rl.models.network.mlp import ExpertMLP
from fp4rl.nn import QuantizedLayer
from fp4rl.version import __version__

_SHARD_BYTES = 512 << 20

WeightOf = Callable[[str, QuantizedLayer], Quantized]
"""Takes a weight's name and its layer, and returns what to write for it."""


def _lift(layer: QuantizedLayer) -> float:
    return FP8_EXACT_LIFT if layer.recipe.weight.scales == "fp8_exact" else 1.0


def lifted(layer: QuantizedLayer, held: Quantized) -> Quantized:
    """The same numbers, with the scales that a file gets."""
    if held.block_scales is None or held.scale is None:
        return held
    block_scales = (held.block_scales.float() * _lift(layer)).to(E4M3)
    return held._replace(block_scales=block_scales, scale=held.scale / _lift(layer))


def _stored(layer: QuantizedLayer, held: Quantized, place: tuple[int | slice, ...]) -> NVFP4Tensor:
    """A piece of a lifted weight."""
    peak = layer.recipe.weight.peak * _lift(layer)
    matrix = place[: layer.weight.dim() - 2]
    if held.codes is None or held.block_scales is None or held.amax is None:
        raise UsageError(
            "the model's fused projections have unequal outer scales, which engines would misread. Use --format bf16."
        )
    return NVFP4Tensor(held.codes[place], held.block_scales[place], held.amax[matrix], peak)


def as_held(name: str, layer: QuantizedLayer) -> Quantized:
    return layer.quantized_weight()


def unstacks_experts(model: Decoder) -> bool:
    """Whether NVFP4 experts are written one by one even in a family that stacks them, as Granite does.

    vLLM finds their scales only so. transformers does not know those names, and would take random weights for the
    experts, unless the shape of some other NVFP4 layer makes it refuse the file.
    """
    others = (layer for layer in model.projections().values() if layer.weight.dim() == 2)
    return any(layer.recipe.weight.format == "nvfp4" for layer in others)


def stored_tensors(
    model: Decoder, form: str, input_amax: Mapping[str, Tensor], weight_of: WeightOf
) -> Iterator[tuple[str, Tensor]]:
    layers = {f"{name}.weight": layer for name, layer in model.quantized_layers()}
    unstacks = unstacks_experts(model)
    for name, parameter in model.base_parameters().items():
        layer = layers.get(name)
        parts = pieces(model.config, name)
        held = None if layer is None else weight_of(name, layer)
        if layer and held and layer.recipe.weight.format == "nvfp4" and form in DIALECTS:
            dialect = DIALECTS[form]
            amax = input_amax.get(name.removesuffix(".weight"))
            held = lifted(layer, held)
            if unstacks:
                parts = pieces_by_expert(model.config, name) or parts
            for part in parts:
                module = part.name.removesuffix(".weight")
                yield from dialect.tensors(module, _stored(layer, held, part.place), amax)
        else:
            dense = parameter if held is None else model.backend.dequantize(held)
            # It is published in FP32, and the decoder does not round it.
            dtype = torch.float32 if name.endswith(".A_log") else torch.bfloat16
            yield from ((part.name, part.of(dense).to(dtype)) for part in parts)
    yield from model.carried.tensors.items()


def _unquantized_linears(model: Decoder) -> list[str]:
    return ["lm_head"] + [
        part.name.removesuffix(".weight")
        for name, layer in model.quantized_layers()
        if name in model.config.linears and layer.recipe.weight.format == "bf16"
        for part in pieces(model.config, f"{name}.weight")
    ]


def _unquantized_experts(model: Decoder) -> list[str]:
    """Engines ask about a layer's experts as one module, or about its first expert, even if they are stored stacked."""
    names = []
    for name, mlp in model.named_modules():
        if not isinstance(mlp, ExpertMLP):
            continue
        if mlp.gate_up_proj.recipe.weight.format == mlp.down_proj.recipe.weight.format == "bf16":
            experts = experts_module(model.config, f"{name}.down_proj")
            names.append(experts)
            if mlp.spec.stacked:
                names += [f"{experts}.0.{part}" for part in ("gate_proj", "up_proj", "down_proj")]
    return names


def matched_as(model: Decoder, form: str, modules: Iterable[str]) -> list[str]:
    """Readers hold a wrapped model's layers under other names than its files do.

    compressed-tensors compares with the reader's own names, so there each becomes a pattern that fits them all.
    """
    if form == "modelopt" or not model.config.is_wrapped:
        return list(modules)
    splits = (module.partition(".layers.") for module in modules)
    return [rf"re:.*model\.layers\.{re.escape(rest)}$" if rest else start for start, _, rest in splits]


def ignored_modules(model: Decoder, form: str) -> list[str]:
    """Those that a quantized checkpoint leaves in BF16. Engines rename the carried parts, so those are patterns."""
    pattern = "*{}*" if form == "modelopt" else r"re:(.*\.)?{}\..*"
    carried = [pattern.format(part) for part in model.carried.parts()]
    return matched_as(model, form, _unquantized_linears(model) + _unquantized_experts(model)) + carried


def _quantization_config(form: str, has_inputs: bool, ignored: list[str]) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "group_size": BLOCK, "dynamic": False}
    inputs = weights
    if form == "modelopt":
        own = {"quant_algo": "NVFP4" if has_inputs else "W4A16_NVFP4", "group_size": BLOCK}
    else:
        own = {"format": "nvfp4-pack-quantized", "quantization_status": "compressed"}
        scales = {"strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}
        weights = weights | scales
        inputs = weights | {"dynamic": "local"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs if has_inputs else None}
    return {"quant_method": form, **own, "ignore": ignored, "config_groups": {"group_0": group}}


def write_files(
    folder: Path, model: Decoder, tensors: Iterable[tuple[str, Tensor]], stated: Mapping[str, Any] | None
) -> None:
    """`stated` is the quantization_config, if there is one."""
    write_tensors(folder, tensors, shard_bytes=_SHARD_BYTES)
    model.carried.write_files(folder)
    if stated is None:
        write_config(folder, model.config, dtype="bfloat16")
        return
    write_config(folder, model.config, dtype="bfloat16", quantization_config=stated)
    if stated["quant_method"] == "modelopt":
        inner = {
            key: stated[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in stated
        }
        inner |= {"kv_cache_quant_algo": None, "exclude_modules": stated["ignore"]}
        producer = {"name": "fp4rl", "version": __version__}
        write_json(folder / MODELOPT_FILE, {"producer": producer, "quantization": inner})


def write_layout(
    folder: Path, model: Decoder, form: str, input_amax: Mapping[str, Tensor], weight_of: WeightOf = as_held
) -> None:
    """By default the weights are the model's own quantized buffers, so nothing is quantized a second time."""
    stated = None
    if form in DIALECTS:
        stated = _quantization_config(form, bool(input_amax), ignored_modules(model, form))
    write_files(folder, model, stored_tensors(model, form, input_amax, weight_of), stated)
