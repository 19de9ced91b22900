"""One decoder layer, built from its specification.

Submodules carry transformers' names, except that q/k/v and gate/up are fused. Their order is that of the parameters,
on which seeds depend.
"""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from fp4rl.backends import AddressTable, Backend, DeltaHeads, LayerCache
from fp4rl.models.architecture.specs import (
    AttentionSpec,
    DeltaNetSpec,
    DenseMLPSpec,
    ExpertMLPSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    NormSpec,
)
from fp4rl.models.network.attention import Attention
from fp4rl.models.network.delta_net import DeltaNet
from fp4rl.models.network.layers import build_norm
from fp4rl.models.network.mlp import DenseMLP, ExpertMLP
from fp4rl.models.network.passes import Pass
from fp4rl.nn import Activation
from fp4rl.nn.activation import InputForm, quantize_input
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
        case DeltaNetSpec():
            return DeltaNet(spec, index, backend)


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
        self._add_norms(spec.mixer_norm)
        self.add_module(spec.mixer.name, _build_mixer(spec.mixer, index, cache_format, backend))
        self._add_norms(spec.mixer_output_norm, spec.mlp_norm)
        self.mlp = _build_mlp(spec.mlp, index, backend)
        self._add_norms(spec.mlp_output_norm)

    def _add_norms(self, *norms: NormSpec | None) -> None:
        for norm in filter(None, norms):
            self.add_module(norm.name, build_norm(norm))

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
        spec = self.spec
        x, summed = self._input(spec.mixer_norm, update, stream, self.mixer.input_form(device))
        update = self._output(spec.mixer_output_norm, self.mixer(x, step))
        x, summed = self._input(spec.mlp_norm, update, summed, self.mlp.input_form(device))
        return self._output(spec.mlp_output_norm, self.mlp(x, step)), summed

    def _input(
        self, norm: NormSpec | None, update: Tensor, stream: Tensor | None, form: InputForm
    ) -> tuple[Activation, Tensor]:
        if norm is not None:
            return getattr(self, norm.name)(update, stream, form, self.backend)
        summed = update if stream is None else update + stream
        return quantize_input(summed, form, self.backend), summed

    def _output(self, norm: NormSpec | None, update: Tensor) -> Tensor:
        if norm is not None:
            update = getattr(self, norm.name).of(update, self.backend)
        multiplier = self.spec.residual_multiplier
        return update if multiplier == 1 else update * multiplier


def check_kernels(
    layers: Iterable[LayerSpec], cache_format: CacheFormat, backend: Backend, device: torch.device
) -> None:
    """Once for each kind of heads, because a GPU backend runs its kernels to check them."""
    for heads in dict.fromkeys(layer.mixer.heads for layer in layers):
        if isinstance(heads, DeltaHeads):
            backend.check_delta_rule(heads, device)
            continue
        backend.check_attention(heads, cache_format == "fp8", device)
        if cache_format == "nvfp4":
            backend.check_nvfp4_cache(heads, device)
