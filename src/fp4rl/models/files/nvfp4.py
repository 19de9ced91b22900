"""NVFP4 checkpoints in the dialects of compressed-tensors and ModelOpt, which store reciprocal outer scales."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.errors import UsageError, require, require_choice
from fp4rl.formats.elements import E4M3, divide, unpack_e2m1
from fp4rl.formats.nvfp4 import NVFP4Tensor, times_block_scales
from fp4rl.formats.scale_rules import BLOCK, SCALE_RULES
from fp4rl.json_files import read_json
from fp4rl.models.files.hub import read_config
from fp4rl.models.files.tensors import TensorReader

INPUT_PEAK = SCALE_RULES["nearest"].peak
"""Both dialects scale a layer's largest input to this."""
FP8_EXACT_LIFT = 4.0
"""Lifts the FP8-exact scales, 2^-8 to 64, out of E4M3's subnormals, which some engines read as zero."""
MODELOPT_FILE = "hf_quant_config.json"


class StoredWeight(NamedTuple):
    codes: Tensor
    block_scales: Tensor
    scale: Tensor
    """FP32 [..., 1]: what each matrix's values are multiplied by."""

    def values(self) -> Tensor:
        return times_block_scales(unpack_e2m1(self.codes), self.block_scales.float())

    def decoded(self) -> Tensor:
        return self.values() * self.scale.unsqueeze(-1)


class Dialect(NamedTuple):
    """The last part of each tensor's name."""

    codes: str
    weight_outer: str
    input_outer: str
    is_reciprocal: bool

    def _outer(self, amax: Tensor, peak: float) -> Tensor:
        """A matrix of zeros has no scale of its own, and readers need a positive one."""
        amax = amax.masked_fill(amax == 0, peak)
        return divide(peak, amax) if self.is_reciprocal else (amax * (1 / peak)).squeeze(-1)

    def tensors(
        self, module: str, weight: NVFP4Tensor, input_amax: Tensor | None
    ) -> Iterator[tuple[str, Tensor]]:
        yield f"{module}.{self.codes}", weight.codes
        yield f"{module}.weight_scale", weight.scales
        yield f"{module}.{self.weight_outer}", self._outer(weight.amax, weight.peak)
        if input_amax is not None:
            yield f"{module}.{self.input_outer}", self._outer(input_amax, INPUT_PEAK)


DIALECTS = {
    "compressed-tensors": Dialect("weight_packed", "weight_global_scale", "input_global_scale", True),
    "modelopt": Dialect("weight", "weight_scale_2", "input_scale", False),
}


def _is_nvfp4(arguments: Any) -> bool:
    wanted = {"num_bits": 4, "type": "float", "group_size": BLOCK}
    return isinstance(arguments, Mapping) and all(arguments.get(key) == wanted[key] for key in wanted)


def _compressed_tensors_has_inputs(stated: Mapping[str, Any]) -> bool:
    require_choice("the model's quantization format", stated.get("format"), ["nvfp4-pack-quantized"])
    groups = stated.get("config_groups")
    schemes = list(groups.values()) if isinstance(groups, Mapping) else []
    is_known = bool(schemes) and all(
        isinstance(scheme, Mapping)
        and _is_nvfp4(scheme.get("weights"))
        and (not scheme.get("input_activations") or _is_nvfp4(scheme["input_activations"]))
        for scheme in schemes
    )
    kinds = {bool(scheme.get("input_activations")) for scheme in schemes} if is_known else set()
    rule = "all be NVFP4, or all be NVFP4 weights alone"
    require(len(kinds) == 1, "the model's config_groups", groups, rule)
    transforms = stated.get("transform_config")
    rule = "be empty: rotations are not supported"
    require(not transforms, "the model's transform_config", transforms, rule)
    return kinds.pop()


def _mappings(named: Any) -> list[Mapping[str, Any]]:
    if not isinstance(named, Mapping):
        return []
    return [entry if isinstance(entry, Mapping) else {} for entry in named.values()]


def _modelopt_has_inputs(stated: Mapping[str, Any]) -> bool:
    field = "the model's quant_algo"
    algorithms = {str(stated.get("quant_algo")).upper()}
    if algorithms == {"MIXED_PRECISION"}:
        field = "the quant_algo of the model's quantized_layers"
        layers = _mappings(stated.get("quantized_layers"))
        algorithms = {str(layer.get("quant_algo")).upper() for layer in layers}
    require_choice(field, " and ".join(sorted(algorithms)), ["NVFP4", "W4A16_NVFP4"])
    groups = _mappings(stated.get("config_groups"))
    are_weights_alone = groups and not any(group.get("input_activations") for group in groups)
    return algorithms == {"NVFP4"} and not are_weights_alone


def _has_fp8_cache(stated: Mapping[str, Any]) -> bool:
    schemes = {key: stated[key] for key in ("kv_cache_scheme", "kv_cache_quant_algo") if stated.get(key)}
    schemes = {key: scheme for key, scheme in schemes.items() if str(scheme).upper() != "NONE"}
    for key, scheme in schemes.items():
        is_fp8 = isinstance(scheme, Mapping) and (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
        names_fp8 = str(scheme).upper() == "FP8"
        require(is_fp8 or names_fp8, f"the model's {key}", scheme, "be FP8, or be left out")
    return bool(schemes)


def stated_quantization(folder: Path) -> tuple[Dialect, bool, bool] | None:
    """The dialect, whether inputs are quantized, and whether the cache is."""
    stated = read_config(folder).source.get("quantization_config")
    if not stated and (folder / MODELOPT_FILE).exists():
        stated = read_json(folder / MODELOPT_FILE)
    if not stated:
        return None
    if isinstance(stated.get("quantization"), Mapping):
        stated = {**stated, **stated["quantization"]}
    if stated.get("quant_method") == "compressed-tensors":
        return DIALECTS["compressed-tensors"], _compressed_tensors_has_inputs(stated), _has_fp8_cache(stated)
    return DIALECTS["modelopt"], _modelopt_has_inputs(stated), _has_fp8_cache(stated)


class NVFP4Reader(TensorReader):
    """Lists and reads an NVFP4 checkpoint's weights as if they were unquantized."""

    def __init__(self, folder: Path, dialect: Dialect, quantizes_inputs: bool, fp8_cache: bool) -> None:
        super().__init__(folder)
        self.dialect = dialect
        self.quantizes_inputs = quantizes_inputs
        self.fp8_cache = fp8_cache
        self._raw = TensorReader(folder)
        parts = {"weight_scale", dialect.codes, dialect.weight_outer, dialect.input_outer} - {"weight"}
        self.quantized: dict[str, Path] = {}
        plain = {}
        for name, path in self._raw.files.items():
            module, _, leaf = name.rpartition(".")
            if leaf in parts:
                self.quantized[f"{module}.weight"] = path
            # Our FP8 cache scales each token and head, so static cache scales are not read.
            elif leaf not in ("k_scale", "v_scale"):
                plain[name] = path
        self.files = plain | self.quantized

    def _outer(self, name: str, count: int | None = None) -> Tensor:
        stored = self._raw.read(name).float().flatten()
        has_count = len(stored) == count if count else len(stored) > 0
        if not has_count or not ((stored > 0) & stored.isfinite()).all():
            raise UsageError(
                f"{name} in {self.folder} must be one positive number for each matrix, but is not."
            )
        return divide(1.0, stored) if self.dialect.is_reciprocal else stored

    def stored(self, name: str, shape: tuple[int, ...]) -> StoredWeight:
        module = name.removesuffix(".weight")
        *leading, width = shape
        codes = self._raw.read(f"{module}.{self.dialect.codes}", (*leading, width // 2))
        block_scales = self._raw.read(f"{module}.weight_scale", (*leading, width // BLOCK))
        if (codes.dtype, block_scales.dtype) != (torch.uint8, E4M3) or width % BLOCK:
            raise UsageError(
                f"{module} in {self.folder} must have uint8 codes and E4M3 scales for blocks of 16."
            )
        outer = self._outer(f"{module}.{self.dialect.weight_outer}", torch.Size(leading[:-1]).numel())
        if not block_scales.float().isfinite().all():
            raise UsageError(f"{module}.weight_scale in {self.folder} holds NaN. Use another checkpoint.")
        if self.quantizes_inputs:
            self.input_amax([name])
        return StoredWeight(codes, block_scales, outer.view(*leading[:-1], 1))

    def input_amax(self, names: Sequence[str]) -> Tensor:
        """One maximum for fused projections and for all experts, as serving engines take it."""
        scales = [self._outer(name.removesuffix("weight") + self.dialect.input_outer) for name in names]
        return torch.cat(scales).max().view(1) * INPUT_PEAK

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name in self.quantized and shape is not None:
            return self.stored(name, shape).decoded()
        return super().read(name, shape)

    def fused(self, places: Mapping[str, tuple[int | slice, ...]], shape: torch.Size) -> Quantized:
        """A parameter's pieces as one operand, packed, with the very codes and scales that are stored."""
        *leading, width = shape
        codes = torch.empty(*leading, width // 2, dtype=torch.uint8)
        block_scales = torch.empty(*leading, width // BLOCK, dtype=E4M3)
        scale = torch.empty(leading)
        for name, place in places.items():
            codes[place], block_scales[place], scale[place] = self.stored(name, (*scale[place].shape, width))
        return packed_weight(codes, block_scales, scale)


def packed_weight(codes: Tensor, block_scales: Tensor, scale: Tensor) -> Quantized:
    """`scale` has a value for each row. It is kept so only if a matrix's rows differ."""
    values = torch.empty(*codes.shape[:-1], 2 * codes.shape[-1], dtype=torch.bfloat16, device="meta")
    if (scale != scale[..., :1]).any():
        return Quantized(values, scale, codes, block_scales)
    outer = scale[..., :1].contiguous()
    return Quantized(values, outer, codes, block_scales, outer * INPUT_PEAK)


def is_nvfp4_checkpoint(folder: Path) -> bool:
    """By its settings alone."""
    return stated_quantization(folder) is not None


def open_weights(folder: Path) -> TensorReader:
    stated = stated_quantization(folder)
    return TensorReader(folder) if stated is None else NVFP4Reader(folder, *stated)
