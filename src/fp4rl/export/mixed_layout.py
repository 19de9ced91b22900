"""Checkpoints whose quantized layers differ: NVFP4 beside FP8, or W4A4 beside W4A16."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.errors import UsageError
from fp4rl.formats.elements import E4M3, E4M3_MAX, divide
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.models import Decoder
from fp4rl.models.files import layouts
from fp4rl.models.files.naming import Piece, experts_module, pieces, pieces_by_expert
from fp4rl.models.files.static_scales import scaled_layers
from fp4rl.nn import QuantizedLayer

# By ModelOpt's names.
W4A4 = "NVFP4"
W4A16 = "W4A16_NVFP4"
FP8_STATIC = "FP8"
FP8_BY_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"


class _Group(NamedTuple):
    """In compressed-tensors' terms, which ModelOpt repeats."""

    format: str
    weights: dict[str, Any]
    input_activations: dict[str, Any] | None


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
_NVFP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": BLOCK, "scale_dtype": str(E4M3)}
_GROUPS = {
    W4A4: _Group("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    W4A16: _Group("nvfp4-pack-quantized", _NVFP4, None),
    FP8_STATIC: _Group("float-quantized", _FP8, _FP8),
    FP8_BY_TOKEN: _Group(
        "float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
    ),
}


def _algorithm(layer: QuantizedLayer, form: str) -> str | None:
    weight, activation = layer.recipe.weight, layer.recipe.activation
    if (weight.format, weight.outer) == ("nvfp4", "tensor"):
        return W4A4 if activation.format == "nvfp4" else W4A16
    if weight.format != "fp8" or activation.format != "fp8":
        return None
    # Of ModelOpt's kinds of FP8, SGLang reads only the static one, and so does vLLM in experts.
    wants_static = form == "modelopt" or layer.store.input_amax is not None
    return FP8_STATIC if wants_static and weight.outer == "tensor" else FP8_BY_TOKEN


def algorithms(model: Decoder, form: str) -> dict[str, str]:
    """How each projection that is not BF16 is written. W4A8 becomes W4A16. Refuses what no dialect holds."""
    found = {}
    for name, layer in scaled_layers(model).items():
        recipe = layer.recipe
        if algorithm := _algorithm(layer, form):
            found[name] = algorithm
        elif recipe.weight.format != "bf16" or recipe.activation.format == "nvfp4":
            raise _refusal(model)
    if not {W4A4, W4A16} & set(found.values()):
        raise _refusal(model)
    return found


def _refusal(model: Decoder) -> UsageError:
    return UsageError(
        f"recipe is {model.recipe.name!r}, but an NVFP4 checkpoint holds W4A4 or W4A16, with one outer scale a "
        "matrix, and beside those W8A8 in FP8. Add --recipe nvfp4, nvfp4-mixed or nvfp4-w4a16, or use --format bf16."
    )


def _pieces(model: Decoder, name: str) -> list[Piece]:
    """Of a quantized projection, whose experts are laid out as those in NVFP4 are."""
    by_expert = pieces_by_expert(model.config, f"{name}.weight") if layouts.unstacks_experts(model) else []
    return by_expert or pieces(model.config, f"{name}.weight")


def _fp8_tensors(
    piece: Piece, held: Quantized, input_amax: Tensor | None, form: str
) -> Iterator[tuple[str, Tensor]]:
    """The scales are stored as they are held, so they come back to the bit."""
    assert held.scale is not None
    module = piece.name.removesuffix(".weight")
    rows = held.scale.expand(held.expanded.shape[:-1])[piece.place]
    # Zeros have no scale of their own, and readers need a positive one.
    scales = {"weight_scale": rows.masked_fill(rows == 0, 1.0)}
    if input_amax is not None:
        scales = {
            "weight_scale": scales["weight_scale"][..., 0],
            "input_scale": divide(input_amax[0], E4M3_MAX),
        }
    yield piece.name, held.expanded[piece.place].to(E4M3)
    for leaf, scale in scales.items():
        yield f"{module}.{leaf}", scale if form == "modelopt" else scale.unsqueeze(-1)


def _tensors(
    model: Decoder, form: str, input_amax: Mapping[str, Tensor], weight_of: layouts.WeightOf
) -> Iterator[tuple[str, Tensor]]:
    in_fp8 = {name: q for name, q in model.projections().items() if q.recipe.weight.format == "fp8"}
    decoded = {piece.name for name in in_fp8 for piece in pieces(model.config, f"{name}.weight")}
    for key, tensor in layouts.stored_tensors(model, form, input_amax, weight_of):
        if key not in decoded:
            yield key, tensor
    for name, layer in in_fp8.items():
        held = weight_of(f"{name}.weight", layer)
        for piece in _pieces(model, name):
            yield from _fp8_tensors(piece, held, input_amax.get(name), form)


def _targets(model: Decoder, form: str, by_layer: Mapping[str, str]) -> dict[str, list[str]]:
    """The checkpoint's modules, by algorithm. ModelOpt names a layer's experts as one."""
    targets = defaultdict[str, list[str]](list)
    for name, algorithm in by_layer.items():
        if form == "modelopt" and model.config.projections[name].experts:
            targets[algorithm].append(experts_module(model.config, name))
        else:
            targets[algorithm] += [piece.name.removesuffix(".weight") for piece in _pieces(model, name)]
    return {algorithm: list(dict.fromkeys(modules)) for algorithm, modules in targets.items()}


def _quantization_config(model: Decoder, form: str) -> dict[str, Any]:
    targets = _targets(model, form, algorithms(model, form))
    groups = {
        f"group_{index}": {
            "targets": layouts.matched_as(model, form, modules),
            **_GROUPS[algorithm]._asdict(),
        }
        for index, (algorithm, modules) in enumerate(targets.items())
    }
    ignored = layouts.ignored_modules(model, form)
    stated = {"quant_method": form, "ignore": ignored, "config_groups": groups}
    if form != "modelopt":
        return stated | {"format": "mixed-precision", "quantization_status": "compressed"}
    layers = {
        module: {"quant_algo": algorithm} | ({"group_size": BLOCK} if algorithm in (W4A4, W4A16) else {})
        for algorithm, modules in targets.items()
        for module in modules
    }
    return stated | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def write_mixed_layout(
    folder: Path,
    model: Decoder,
    form: str,
    input_amax: Mapping[str, Tensor],
    weight_of: layouts.WeightOf = layouts.as_held,
) -> None:
    """`input_amax` has a maximum for each layer whose algorithm is W4A4 or FP8_STATIC, and for no other."""
    tensors = _tensors(model, form, input_amax, weight_of)
    layouts.write_files(folder, model, tensors, _quantization_config(model, form))
