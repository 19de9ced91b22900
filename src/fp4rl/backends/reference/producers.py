"""Norms and SwiGLU, each followed by quantization."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4rl.backends.records import GELU_CUBIC, GELU_LINEAR, Gating, Norm, Quantized
from fp4rl.backends.reference.quantizers import quantize
from fp4rl.recipes import Operand


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP64 is rounded by way of FP32, as in a kernel. torch 2.13 does that by itself, and torch 2.16 does not."""
    if x.dtype == torch.float64 and dtype != torch.float64:
        x = x.float()
    return x.to(dtype)


def standardize(x: Tensor, eps: float, centered: bool = False) -> tuple[Tensor, Tensor]:
    """x at unit mean square along its last dimension, and the factor that took it there."""
    if centered:
        x = x - x.mean(-1, keepdim=True)
    factor = (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return x * factor, factor


def standardize_backward(gradient: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    return (gradient - unit * (gradient * unit).mean(-1, keepdim=True)) * factor


def rounded_gain(gain: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    """FP32."""
    rounded = gain.to(dtype).float()
    return rounded + offset if offset else rounded


def norm(
    x: Tensor, residual: Tensor | None, norm: Norm, operand: Operand, pack: bool, keep: bool
) -> tuple[Quantized, Tensor, Tensor | None]:
    stream = x if residual is None else x + residual
    gain = rounded_gain(norm.gain, norm.gain_offset, x.dtype)
    normed = standardize(stream.double(), norm.eps, norm.centered)[0].mul_(gain.double())
    if norm.bias is not None:
        normed += norm.bias.to(x.dtype)
    normed = narrowed(normed, x.dtype)
    return quantize(normed, operand, pack=pack), stream, normed if keep else None


def norm_backward(
    gradient: Tensor, stream_gradient: Tensor | None, stream: Tensor, norm: Norm
) -> tuple[Tensor, Tensor]:
    gradient = gradient.float()
    unit, factor = standardize(stream.float(), norm.eps, norm.centered)
    gain = rounded_gain(norm.gain, norm.gain_offset, stream.dtype)
    total = standardize_backward(gradient * gain, unit, factor)
    if norm.centered:
        total -= total.mean(-1, keepdim=True)
    if stream_gradient is not None:
        total += stream_gradient
    return total.to(stream.dtype), (gradient * unit).sum(0)


def _gated(gate: Tensor, gating: Gating) -> Tensor:
    match gating:
        case "silu":
            return F.silu(gate)
        case "gelu":
            return F.gelu(gate, approximate="tanh")
        case "sigmoid":
            return gate.sigmoid()


def swiglu(
    gate_up: Tensor, operand: Operand, pack: bool, keep: bool, gating: Gating = "silu"
) -> tuple[Quantized, Tensor | None]:
    # FP64, because a CPU's FP32 exp differs in the last bit between a row's vectorized part and its tail.
    gate, up = gate_up.double().chunk(2, dim=-1)
    product = narrowed(_gated(gate, gating).mul_(up), gate_up.dtype)
    return quantize(product, operand, pack=pack), product if keep else None


def swiglu_backward(gradient: Tensor, gate_up: Tensor, gating: Gating = "silu") -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    logit, slope = gate, gate
    if gating == "gelu":
        logit = gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)
        slope = gate * (GELU_LINEAR + 3 * GELU_CUBIC * gate * gate)
    sigmoid = logit.sigmoid()
    gated = gradient.float() * sigmoid
    if gating == "sigmoid":
        parts = [gated * up * (1 - sigmoid), gated]
    else:
        parts = [gated * up * (1 + slope * (1 - sigmoid)), gated * gate]
    return torch.cat(parts, dim=-1).to(gate_up.dtype)
