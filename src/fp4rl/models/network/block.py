"""One decoder layer, built from its specification.

Submodules carry transformers' names, except that q/k/v and gate/up are fused. Their order is that of the parameters,
on which seeds depend.
"""

from typing import Protocol

import torch
from torch import Tensor

from fp4rl.backends import AddressTable, Backend, LayerCache
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DenseMLPSpec,
    ExpertMLPSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
)
from fp4rl.models.network.attention import Attention
from fp4rl.models.network.layers import RMSNorm
from fp4rl.models.network.mlp import DenseMLP, ExpertMLP
from fp4rl.models.network.passes import Pass
from fp4rl.nn import Activation
from fp4rl.nn.activation import InputForm
from fp4rl.recipes import CacheFormat


class Mixer(Protocol):
    """The module through which a token sees earlier ones. It alone knows what it keeps of them."""

    def input_form(self, device: torch.device) -> InputForm:
        """How the norm before it quantizes its input."""

    def new_cache(self, table: AddressTable) -> LayerCache:
        """An empty one, which a pass hands back to it as `step.cache.layers[index]`."""

    def __call__(self, x: Activation, step: Pass) -> Tensor: ...


def _build_mixer(spec: MixerSpec, index: int, cache_format: CacheFormat, backend: Backend) -> torch.nn.Module:
    match spec:
        case AttentionSpec():
            return Attention(spec, index, cache_format, backend)


def _build_mlp(spec: MLPSpec, index: int, backend: Backend) -> DenseMLP | ExpertMLP:
    match spec:
        case DenseMLPSpec():
            return DenseMLP(spec, backend)
        case ExpertMLPSpec():
            return ExpertMLP(spec, index, backend)


class Layer(torch.nn.Module):
    def __init__(self, spec: LayerSpec, index: int, cache_format: CacheFormat, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.backend = backend
        self.add_module(spec.mixer_norm.name, RMSNorm(spec.mixer_norm.width, spec.mixer_norm.eps))
        self.add_module(spec.mixer.name, _build_mixer(spec.mixer, index, cache_format, backend))
        self.add_module(spec.mlp_norm.name, RMSNorm(spec.mlp_norm.width, spec.mlp_norm.eps))
        self.mlp = _build_mlp(spec.mlp, index, backend)

    @property
    def mixer(self) -> Mixer:
        mixer: Mixer = getattr(self, self.spec.mixer.name)
        return mixer

    def has_gradients(self) -> bool:
        """Whether a backward pass has reached the mixer, and its gradients have not been taken away since."""
        mixer = self.spec.mixer
        output = next(name for name, linear in mixer.linears().items() if linear.writes_stream)
        return self.get_parameter(f"{mixer.name}.{output}.weight").grad is not None

    def forward(self, update: Tensor, stream: Tensor | None, step: Pass) -> tuple[Tensor, Tensor]:
        """Takes and returns the last output and the residual stream, to which the next norm adds it."""
        device = update.device
        mixer = self.mixer
        mixer_norm = getattr(self, self.spec.mixer_norm.name)
        mlp_norm = getattr(self, self.spec.mlp_norm.name)
        x, summed = mixer_norm(update, stream, mixer.input_form(device), self.backend)
        update = self._scaled(mixer(x, step))
        x, summed = mlp_norm(update, summed, self.mlp.input_form(device), self.backend)
        return self._scaled(self.mlp(x, step)), summed

    def _scaled(self, update: Tensor) -> Tensor:
        multiplier = self.spec.residual_multiplier
        return update if multiplier == 1 else update * multiplier
