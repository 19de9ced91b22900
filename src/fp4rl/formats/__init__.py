"""NVFP4, MXFP8 and FP8 arithmetic in plain PyTorch. The same input gives the same bytes on every device."""

from fp4rl.formats.fp8 import FP8Tensor, quantize_fp8, quantize_fp8_heads
from fp4rl.formats.hadamard import hadamard_transform
from fp4rl.formats.mxfp8 import MXFP8Tensor, quantize_mxfp8
from fp4rl.formats.nvfp4 import NVFP4Tensor, quantize_nvfp4, swizzle_scales
from fp4rl.formats.scale_rules import FP8_EXACT_SCALES
from fp4rl.formats.statistics import QuantizationStatistics, quantization_statistics

__all__ = [
    "FP8_EXACT_SCALES",
    "FP8Tensor",
    "MXFP8Tensor",
    "NVFP4Tensor",
    "QuantizationStatistics",
    "hadamard_transform",
    "quantization_statistics",
    "quantize_fp8",
    "quantize_fp8_heads",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "swizzle_scales",
]
