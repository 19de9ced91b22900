"""The decoder's blocks. Submodules carry transformers' names, except that q/k/v and gate/up are fused."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fp4rl.backends import (
    Backend,
    CacheWrite,
    DecodeBatch,
    Norm,
    PackedLayout,
    PagedCache,
    Quantized,
    Rotation,
)
from fp4rl.models.config import Experts, ModelConfig
from fp4rl.nn import Activation, GroupedLinear, Linear
from fp4rl.nn.activation import InputForm, normalize, swiglu
from fp4rl.nn.attention import attention
from fp4rl.nn.routing import route, run_experts

Recompute = Literal["none", "mlp", "layers"]
"""What the backward pass makes again instead of keeping: nothing, each dense MLP's widest tensor, or all."""


@dataclass
class Routes:
    """The experts of one pass, as int32 [tokens, top_k] for each expert layer, by layer index."""

    forced: dict[int, Tensor] = field(default_factory=dict)
    chosen: dict[int, Tensor] = field(default_factory=dict)

    def stacked(self) -> Tensor:
        """[tokens, expert layers, top_k]."""
        return torch.stack([self.chosen[layer] for layer in sorted(self.chosen)], dim=1)


@dataclass
class Pass:
    """One forward pass: over packed sequences, or one decoding step."""

    batch: PackedLayout | DecodeBatch
    cache: PagedCache | None = None
    slots: Tensor | None = None
    """Where in the cache each token's keys and values go."""
    routes: Routes = field(default_factory=Routes)
    recompute: Recompute = "none"


class Gain(torch.nn.Module):
    """An RMSNorm's weight."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))


class Attention(torch.nn.Module):
    def __init__(self, config: ModelConfig, index: int, backend: Backend) -> None:
        super().__init__()
        heads = self.heads = config.heads
        self.index, self.backend = index, backend
        self.qkv_proj = Linear(config.width, heads.total * heads.dim, config.qkv_bias, "bf16")
        self.o_proj = Linear(heads.query * heads.dim, config.width, config.output_bias, "bf16")
        self.q_norm = Gain(heads.dim) if config.head_norms else None
        self.k_norm = Gain(heads.dim) if config.head_norms else None

    def forward(self, x: Activation, rotation: Rotation, step: Pass) -> Tensor:
        qkv = self.qkv_proj.project(x)
        if self.q_norm is not None and self.k_norm is not None:
            rotation = rotation._replace(query_gain=self.q_norm.weight, key_gain=self.k_norm.weight)
        write = (
            None
            if step.cache is None or step.slots is None
            else CacheWrite(step.cache, self.index, step.slots)
        )
        if isinstance(step.batch, PackedLayout):
            attended = attention(qkv, self.heads, rotation, step.batch, write, self.backend)
        else:
            assert step.cache is not None
            rotated = self.backend.rotate(qkv, self.heads, rotation, write)
            attended = self.backend.attend_cached(rotated, step.cache, self.index, step.batch).flatten(1)
        return self.o_proj.project(self.o_proj.quantize_input(attended))


class DenseMLP(torch.nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_up_proj = Linear(config.width, 2 * config.mlp_width, config.mlp_bias, "bf16")
        self.down_proj = Linear(config.mlp_width, config.width, config.mlp_bias, "bf16")

    def input_form(self, device: torch.device) -> InputForm:
        return self.gate_up_proj.input_form(device)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        first, device = self.gate_up_proj, x.handle.device
        backend, gate_up, quantized = first.backend_on(device), first.project(x), x.quantized

        def remake(_: None) -> Tensor:
            return backend.matmul(quantized, first.quantized_weight(), torch.bfloat16, first.bias, None)

        # gate_up is nearly half of what a layer saves, and one product brings it back.
        with saved_tensors_hooks(lambda _: None, remake) if step.recompute == "mlp" else nullcontext():
            gated = swiglu(gate_up, self.down_proj.input_form(device), backend)
        return self.down_proj.project(gated)


class ExpertMLP(torch.nn.Module):
    def __init__(self, width: int, experts: Experts, index: int, backend: Backend) -> None:
        super().__init__()
        self.shape, self.index, self.backend = experts, index, backend
        self.gate = Linear(width, experts.count, False, "bf16", backend=backend)
        self.gate_up_proj = GroupedLinear(experts.count, width, 2 * experts.width, "bf16")
        self.down_proj = GroupedLinear(experts.count, experts.width, width, "bf16")

    def input_form(self, device: torch.device) -> InputForm:
        """The router reads the unquantized input."""
        return self.gate_up_proj.input_form(device)._replace(keep_original=True)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        logits = self.gate.project(Activation(x.handle, Quantized(x.handle.detach())), torch.float32)
        forced = step.routes.forced.get(self.index)
        choices, gates = route(logits, self.shape.top_k, self.shape.renormalize, forced, self.backend)
        step.routes.chosen[self.index] = choices
        return run_experts(x, choices, gates, self.gate_up_proj, self.down_proj)


class Layer(torch.nn.Module):
    def __init__(self, config: ModelConfig, index: int, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.input_layernorm = Gain(config.width)
        self.self_attn = Attention(config, index, backend)
        self.post_attention_layernorm = Gain(config.width)
        experts = config.experts
        self.mlp: DenseMLP | ExpertMLP = (
            ExpertMLP(config.width, experts, index, backend)
            if experts and index in experts.layers
            else DenseMLP(config)
        )

    def forward(
        self, update: Tensor, stream: Tensor | None, rotation: Rotation, step: Pass
    ) -> tuple[Tensor, Tensor]:
        """A block's `update` is added to the residual `stream` by the next norm, which saves a pass."""
        x, stream = self._normalize(
            update, stream, self.input_layernorm, self.self_attn.qkv_proj.input_form(update.device)
        )
        update = self._scaled(self.self_attn(x, rotation, step))
        x, stream = self._normalize(
            update, stream, self.post_attention_layernorm, self.mlp.input_form(update.device)
        )
        return self._scaled(self.mlp(x, step)), stream

    def _normalize(
        self, update: Tensor, stream: Tensor | None, gain: Gain, form: InputForm
    ) -> tuple[Activation, Tensor]:
        return normalize(update, stream, Norm(gain.weight, None, self.config.norm_eps), form, self.backend)

    def _scaled(self, update: Tensor) -> Tensor:
        return update if self.config.residual_multiplier == 1 else update * self.config.residual_multiplier
