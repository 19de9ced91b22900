"""What a quantized checkpoint's settings say that it holds. Which layer holds what is read from its tensors."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from fp4rl.errors import require, require_choice
from fp4rl.formats.scale_rules import BLOCK

_USUAL_FP8_BLOCK = 128


class Scheme(Enum):
    W4A4 = auto()
    W4A16 = auto()
    W8A8 = auto()
    W8A16 = auto()


NVFP4_SCHEMES = frozenset({Scheme.W4A4, Scheme.W4A16})
_OF_MODELOPT = {
    "NVFP4": Scheme.W4A4,
    "W4A16_NVFP4": Scheme.W4A16,
    "FP8": Scheme.W8A8,
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme.W8A8,
    "FP8_PB_WO": Scheme.W8A16,
    "FP8_BLOCK_SCALES": Scheme.W8A8,
}


class Stated(NamedTuple):
    dialect: str
    schemes: frozenset[Scheme]
    """At least one is NVFP4."""
    fp8_cache: bool
    fp8_block: tuple[int, int]
    """The rows and columns that share a scale, in FP8 layers that have blocks."""

    @property
    def has_fp8_layers(self) -> bool:
        return not self.schemes <= NVFP4_SCHEMES


def _mappings(named: Any) -> list[Mapping[str, Any]]:
    if not isinstance(named, Mapping):
        return []
    return [entry if isinstance(entry, Mapping) else {} for entry in named.values()]


def _format_of(arguments: Any) -> str | None:
    if not isinstance(arguments, Mapping) or arguments.get("type") != "float":
        return None
    if (arguments.get("num_bits"), arguments.get("group_size")) == (4, BLOCK):
        return "nvfp4"
    return "fp8" if arguments.get("num_bits") == 8 else None


def _scheme_of_group(group: Mapping[str, Any]) -> Scheme | None:
    weights = _format_of(group.get("weights"))
    inputs = group.get("input_activations")
    if inputs and _format_of(inputs) != weights:
        return None
    if weights == "nvfp4":
        return Scheme.W4A4 if inputs else Scheme.W4A16
    # FP8 weights in groups are MXFP8.
    if weights == "fp8" and not group["weights"].get("group_size"):
        return Scheme.W8A8 if inputs else Scheme.W8A16
    return None


def _compressed_tensors_schemes(stated: Mapping[str, Any]) -> frozenset[Scheme]:
    formats = ["nvfp4-pack-quantized", "mixed-precision"]
    require_choice("the model's quantization format", stated.get("format"), formats)
    groups = stated.get("config_groups")
    schemes = {_scheme_of_group(group) for group in _mappings(groups)}
    rule = "each be NVFP4 or FP8, with inputs in the same format or unquantized, and one must be NVFP4"
    require(None not in schemes and bool(schemes & NVFP4_SCHEMES), "the model's config_groups", groups, rule)
    transforms = stated.get("transform_config")
    rule = "be empty: rotations are not supported"
    require(not transforms, "the model's transform_config", transforms, rule)
    return frozenset(filter(None, schemes))


def _modelopt_schemes(stated: Mapping[str, Any]) -> frozenset[Scheme]:
    algorithm = str(stated.get("quant_algo")).upper()
    require_choice("the model's quant_algo", algorithm, ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"])
    algorithms = {algorithm}
    field = "the quant_algo of the model's quantized_layers"
    if algorithm == "MIXED_PRECISION":
        layers = _mappings(stated.get("quantized_layers"))
        algorithms = {str(layer.get("quant_algo")).upper() for layer in layers}
    for name in sorted(algorithms):
        require_choice(field, name, _OF_MODELOPT)
    schemes = {_OF_MODELOPT[name] for name in algorithms}
    require(
        bool(schemes & NVFP4_SCHEMES), field, sorted(algorithms), "be NVFP4 or W4A16_NVFP4 for some layer"
    )
    groups = _mappings(stated.get("config_groups"))
    if schemes == {Scheme.W4A4} and groups and not any(group.get("input_activations") for group in groups):
        return frozenset({Scheme.W4A16})
    return frozenset(schemes)


def _has_fp8_cache(stated: Mapping[str, Any]) -> bool:
    schemes = {key: stated[key] for key in ("kv_cache_scheme", "kv_cache_quant_algo") if stated.get(key)}
    schemes = {key: scheme for key, scheme in schemes.items() if str(scheme).upper() != "NONE"}
    for key, scheme in schemes.items():
        is_fp8 = isinstance(scheme, Mapping) and (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
        names_fp8 = str(scheme).upper() == "FP8"
        require(is_fp8 or names_fp8, f"the model's {key}", scheme, "be FP8, or be left out")
    return bool(schemes)


def _fp8_block(stated: Mapping[str, Any]) -> tuple[int, int]:
    weights = (group.get("weights") for group in _mappings(stated.get("config_groups")))
    blocks = [
        each["block_structure"]
        for each in weights
        if _format_of(each) and each and each.get("block_structure")
    ]
    if not blocks:
        return _USUAL_FP8_BLOCK, _USUAL_FP8_BLOCK
    first = blocks[0]
    is_pair = (
        isinstance(first, list) and len(first) == 2 and all(type(size) is int and size > 0 for size in first)
    )
    rule = "be the same two positive sizes in every group"
    require(is_pair and all(block == first for block in blocks), "the model's block_structure", blocks, rule)
    return first[0], first[1]


def parse_quantization(stated: Mapping[str, Any]) -> Stated:
    """From a quantization_config, or from ModelOpt's own file. Refuses what cannot be read."""
    if isinstance(stated.get("quantization"), Mapping):
        stated = {**stated, **stated["quantization"]}
    if stated.get("quant_method") == "compressed-tensors":
        dialect, schemes = "compressed-tensors", _compressed_tensors_schemes(stated)
    else:
        dialect, schemes = "modelopt", _modelopt_schemes(stated)
    return Stated(dialect, schemes, _has_fp8_cache(stated), _fp8_block(stated))
