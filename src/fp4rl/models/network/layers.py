"""The small modules that mixers and MLPs are built from."""

import torch
from torch import Tensor

from fp4rl.backends import Backend, Norm
from fp4rl.models.architecture.specs import LinearSpec, NormSpec
from fp4rl.nn import Activation, GroupedLinear, Linear
from fp4rl.nn.activation import InputForm, normalize
from fp4rl.recipes import BF16

UNQUANTIZED = InputForm(BF16, pack=False, keep_original=True)


class RMSNorm(torch.nn.Module):
    def __init__(self, width: int, eps: float, is_zero_centered: bool = False) -> None:
        super().__init__()
        self.gain_offset = float(is_zero_centered)
        self.weight = torch.nn.Parameter(torch.full((width,), 1.0 - self.gain_offset))
        self.eps = eps

    def _norm(self) -> Norm:
        return Norm(self.weight, None, self.eps, gain_offset=self.gain_offset)

    def forward(
        self, update: Tensor, stream: Tensor | None, form: InputForm, backend: Backend
    ) -> tuple[Activation, Tensor]:
        """Adds a block's `update` to the residual `stream`, which saves a pass. Returns the norm and the sum."""
        return normalize(update, stream, self._norm(), form, backend)

    def of(self, x: Tensor, backend: Backend) -> Tensor:
        """The BF16 norm of something other than the residual stream. It calls no hooks."""
        return normalize(x, None, self._norm(), UNQUANTIZED, backend)[0].handle


def build_norm(spec: NormSpec) -> RMSNorm:
    return RMSNorm(spec.width, spec.eps, spec.is_zero_centered)


class HookPoint(torch.nn.Module):
    """Shows hooks what a fused operation has made. What they return is not used."""

    def forward(self, *tensors: Tensor) -> None:
        pass


def build_linear(spec: LinearSpec, backend: Backend) -> Linear:
    """In BF16, until the decoder assigns its recipe."""
    return Linear(spec.inputs, spec.outputs, spec.bias, "bf16", backend=backend)


def build_grouped_linear(spec: LinearSpec, backend: Backend) -> GroupedLinear:
    assert spec.experts is not None
    return GroupedLinear(spec.experts, spec.inputs, spec.outputs, "bf16", backend=backend)
