"""NVFP4 checkpoints in the dialects of compressed-tensors and ModelOpt, which store reciprocal outer scales.

Some layers of such a checkpoint may be in FP8.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Quantized
from fp4rl.errors import UsageError
from fp4rl.formats.elements import E4M3, E4M3_MAX, divide, unpack_e2m1
from fp4rl.formats.nvfp4 import NVFP4Tensor, times_block_scales
from fp4rl.formats.scale_rules import BLOCK, SCALE_RULES
from fp4rl.json_files import read_json
from fp4rl.models.files import fp8
from fp4rl.models.files.hub import read_config
from fp4rl.models.files.schemes import Scheme, Stated, parse_quantization
from fp4rl.models.files.tensors import TensorReader

INPUT_PEAK = SCALE_RULES["nearest"].peak
"""Both dialects scale a layer's largest input to this."""
FP8_EXACT_LIFT = 4.0
"""Lifts the FP8-exact scales, 2^-8 to 64, out of E4M3's subnormals, which some engines read as zero."""
MODELOPT_FILE = "hf_quant_config.json"
# Our FP8 cache scales each token and head, so attention's static scales are not read.
_ATTENTION_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


Places = Mapping[str, tuple[int | slice, ...]]
"""Where each of a checkpoint's tensors lies in a parameter."""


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


def stated_quantization(folder: Path) -> Stated | None:
    stated = read_config(folder).source.get("quantization_config")
    if not stated and (folder / MODELOPT_FILE).exists():
        stated = read_json(folder / MODELOPT_FILE)
    return parse_quantization(stated) if stated else None


class NVFP4Reader(TensorReader):
    """Lists and reads an NVFP4 checkpoint's weights as if they were unquantized."""

    def __init__(self, folder: Path, stated: Stated) -> None:
        super().__init__(folder)
        self.stated = stated
        self.dialect = dialect = DIALECTS[stated.dialect]
        self._raw = TensorReader(folder)
        of_nvfp4 = {dialect.codes, dialect.weight_outer, dialect.input_outer} - {"weight"}
        of_fp8 = {*fp8.WEIGHT_SCALES, fp8.INPUT_SCALE}
        self.quantized: dict[str, Path] = {}
        """The weights in NVFP4."""
        self.in_fp8: dict[str, Path] = {}
        plain = {}
        for name, path in self._raw.files.items():
            module, _, leaf = name.rpartition(".")
            if leaf in of_nvfp4 or leaf in of_fp8:
                is_fp8 = stated.has_fp8_layers and f"{module}.{dialect.weight_outer}" not in self._raw.files
                (self.in_fp8 if is_fp8 else self.quantized)[f"{module}.weight"] = path
            elif leaf not in _ATTENTION_SCALES:
                plain[name] = path
        self.files = plain | self.quantized | self.in_fp8

    def _input_scale(self, name: str) -> str:
        return name.removesuffix("weight") + (
            fp8.INPUT_SCALE if name in self.in_fp8 else self.dialect.input_outer
        )

    def has_static_inputs(self, name: str) -> bool:
        """Whether a quantized weight's input has a stored scale. If all NVFP4 layers are W4A4, it must have."""
        is_present = self._input_scale(name) in self._raw.files
        if name in self.in_fp8:
            return is_present
        schemes = self.stated.schemes
        return Scheme.W4A4 in schemes and (is_present or Scheme.W4A16 not in schemes)

    def _positive(self, name: str, count: int | None = None) -> Tensor:
        stored = self._raw.read(name).float().flatten()
        has_count = len(stored) == count if count else len(stored) > 0
        if not has_count or not ((stored > 0) & stored.isfinite()).all():
            raise UsageError(
                f"{name} in {self.folder} must be one positive number for each matrix, but is not."
            )
        return stored

    def _outer(self, name: str, count: int | None = None) -> Tensor:
        stored = self._positive(name, count)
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
        if self.has_static_inputs(name):
            self.input_amax([name])
        return StoredWeight(codes, block_scales, outer.view(*leading[:-1], 1))

    def input_amax(self, names: Sequence[str]) -> Tensor:
        """One maximum for fused projections and for all experts, as serving engines take it."""
        keys = [self._input_scale(name) for name in names]
        if names[0] in self.in_fp8:
            return torch.cat([self._positive(key) for key in keys]).max().view(1) * E4M3_MAX
        return torch.cat([self._outer(key) for key in keys]).max().view(1) * INPUT_PEAK

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name in self.quantized and shape is not None:
            return self.stored(name, shape).decoded()
        if name in self.in_fp8 and shape is not None:
            return fp8.decode_fp8(self._raw, name, shape, self.stated.fp8_block)
        return super().read(name, shape)

    def read_decoded(self, name: str) -> Tensor:
        if name in self.in_fp8:
            return self.read(name, self._raw.read(name).shape).bfloat16()
        if name in self.quantized:
            *leading, pairs = self._raw.read(name.removesuffix("weight") + self.dialect.codes).shape
            return self.read(name, (*leading, 2 * pairs)).bfloat16()
        return self.read(name)

    def fp8_row_scales(self, places: Places, shape: tuple[int, ...]) -> Tensor | None:
        """A scale for each row of a parameter whose pieces are all FP8. None if any of them has blocks."""
        scale = torch.empty(shape[:-1])
        for name, place in places.items():
            piece = (*scale[place].shape, shape[-1])
            stored = fp8.read_fp8_scales(self._raw, name, piece, self.stated.fp8_block)
            if stored.block:
                return None
            scale[place] = stored.values.squeeze(-1)
        return scale

    def fp8_codes(self, places: Places, shape: tuple[int, ...]) -> Tensor:
        codes = torch.empty(shape, dtype=E4M3)
        for name, place in places.items():
            codes[place] = fp8.read_fp8_codes(self._raw, name, codes[place].shape)
        return codes

    def fused(self, places: Places, shape: torch.Size) -> Quantized:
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
    return TensorReader(folder) if stated is None else NVFP4Reader(folder, stated)
