"""The decoder's blocks. Submodules carry transformers' names, except that q/k/v and gate/up are fused."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from fp4rl.backends import Backend, CacheWrite, DecodeBatch, Norm, PackedLayout, PagedCache, RotaryInputs
from fp4rl.models.architecture.config import Experts, ModelConfig
from fp4rl.models.files.naming import UnsplitLinear
from fp4rl.models.network.head_spacing import HeadSpacing
from fp4rl.models.network.rotary import unrotated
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


class RMSNorm(torch.nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(width)), eps

    def forward(
        self, update: Tensor, stream: Tensor | None, form: InputForm, backend: Backend
    ) -> tuple[Activation, Tensor]:
        """Adds a block's `update` to the residual `stream`, which saves a pass. Returns the norm and the sum."""
        return normalize(update, stream, Norm(self.weight, None, self.eps), form, backend)


class HookPoint(torch.nn.Module):
    """Shows hooks what a fused operation has made. What they return is not used."""

    def forward(self, *tensors: Tensor) -> None:
        pass


def _fused_projection(config: ModelConfig, outputs: int, bias: bool) -> Linear:
    return (UnsplitLinear if config.family.fused_files else Linear)(config.width, outputs, bias, "bf16")


class Attention(torch.nn.Module):
    def __init__(self, config: ModelConfig, index: int, backend: Backend) -> None:
        super().__init__()
        heads = self.heads = config.heads
        self.index, self.backend, self.rotary = index, backend, HookPoint()
        self.spacing, self.rotates = HeadSpacing(config), index not in config.unrotated_layers
        self.qkv_proj = _fused_projection(config, heads.total * config.head_dim, config.qkv_bias)
        self.o_proj = Linear(heads.query * config.head_dim, config.width, config.output_bias, "bf16")
        # The rotary kernel applies these.
        self.q_norm = RMSNorm(heads.dim) if config.head_norms else None
        self.k_norm = RMSNorm(heads.dim) if config.head_norms else None

    def forward(self, x: Activation, rotation: RotaryInputs, step: Pass) -> Tensor:
        qkv, cache = self.spacing.spread(self.qkv_proj(x.handle, quantized=x.quantized)), step.cache
        if not self.rotates:
            rotation = unrotated(rotation)
        if self.q_norm is not None and self.k_norm is not None:
            rotation = rotation._replace(query_gain=self.q_norm.weight, key_gain=self.k_norm.weight)
        if rotation.nvfp4 is not None and (means := rotation.nvfp4.key_means) is not None:
            rotation = rotation._replace(nvfp4=rotation.nvfp4._replace(key_means=means[self.index]))
        write = None if cache is None or step.slots is None else CacheWrite(cache, self.index, step.slots)
        if isinstance(step.batch, PackedLayout):
            attended = attention(qkv, self.heads, rotation, step.batch, write, self.backend, self.rotary)
        else:
            assert cache is not None
            self.rotary(rotated := self.backend.rotate(qkv, self.heads, rotation, write))
            attended = self.backend.attend_cached(rotated, cache, self.index, step.batch).flatten(1)
        attended = self.spacing.gather(attended)
        return self.o_proj(attended, quantized=self.o_proj.quantize_input(attended).quantized)


class DenseMLP(torch.nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_up_proj = _fused_projection(config, 2 * config.mlp_width, config.mlp_bias)
        self.down_proj = Linear(config.mlp_width, config.width, config.mlp_bias, "bf16")

    def input_form(self, device: torch.device) -> InputForm:
        return self.gate_up_proj.input_form(device)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        form, backend = self.down_proj.input_form(x.handle.device), self.down_proj.backend_on(x.handle.device)
        # gate_up is nearly half of what a layer saves, and one product brings it back.
        gated = self.gate_up_proj.feed(
            lambda gate_up: swiglu(gate_up, form, backend), x, step.recompute == "mlp"
        )
        return self.down_proj(gated.handle, quantized=gated.quantized)


class ExpertMLP(torch.nn.Module):
    def __init__(self, width: int, experts: Experts, index: int, backend: Backend) -> None:
        super().__init__()
        self.shape, self.index, self.backend, self.routing = experts, index, backend, HookPoint()
        self.gate = Linear(width, experts.count, False, "bf16", backend=backend)
        self.gate_up_proj = GroupedLinear(experts.count, width, 2 * experts.width, "bf16")
        self.down_proj = GroupedLinear(experts.count, experts.width, width, "bf16")

    def input_form(self, device: torch.device) -> InputForm:
        """The router reads the unquantized input."""
        return self.gate_up_proj.input_form(device)._replace(keep_original=True)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        logits, forced = self.gate(x.handle, dtype=torch.float32), step.routes.forced.get(self.index)
        choices, gates = route(logits, self.shape.top_k, self.shape.renormalize, forced, self.backend)
        step.routes.chosen[self.index] = choices
        self.routing(choices, gates)
        return run_experts(x, choices, gates, self.gate_up_proj, self.down_proj)


class Layer(torch.nn.Module):
    def __init__(self, config: ModelConfig, index: int, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.input_layernorm = RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, index, backend)
        self.post_attention_layernorm = RMSNorm(config.width, config.norm_eps)
        experts = config.experts
        self.mlp: DenseMLP | ExpertMLP = (
            ExpertMLP(config.width, experts, index, backend)
            if experts and index in experts.layers
            else DenseMLP(config)
        )

    def forward(
        self, update: Tensor, stream: Tensor | None, rotation: RotaryInputs, step: Pass
    ) -> tuple[Tensor, Tensor]:
        device, backend = update.device, self.backend
        x, summed = self.input_layernorm(update, stream, self.self_attn.qkv_proj.input_form(device), backend)
        update = self._scaled(self.self_attn(x, rotation, step))
        x, summed = self.post_attention_layernorm(update, summed, self.mlp.input_form(device), backend)
        return self._scaled(self.mlp(x, step)), summed

    def _scaled(self, update: Tensor) -> Tensor:
        return update if self.config.residual_multiplier == 1 else update * self.config.residual_multiplier
