"""The token mixer with a recurrent state: Gated DeltaNet."""

import torch
from torch import Tensor

from fp4rl.backends import AddressTable, Backend, DeltaInputs, PackedLayout, StateCache
from fp4rl.models.architecture.specs import DeltaNetSpec
from fp4rl.models.network.layers import HookPoint, RMSNorm, build_linear
from fp4rl.models.network.passes import Pass
from fp4rl.nn import Activation
from fp4rl.nn.activation import InputForm, swiglu
from fp4rl.nn.delta_rule import delta_rule


class Convolution(torch.nn.Module):
    """Holds a depthwise kernel as a vector, like all weights that are never quantized or sharded."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(channels * taps))


class DeltaNet(torch.nn.Module):
    def __init__(self, spec: DeltaNetSpec, index: int, backend: Backend) -> None:
        super().__init__()
        self.heads = heads = spec.heads
        self.index = index
        self.backend = backend
        self.A_log = torch.nn.Parameter(torch.empty(heads.value_heads))
        self.dt_bias = torch.nn.Parameter(torch.empty(heads.value_heads))
        linears = spec.linears()
        self.in_proj_qkvz = build_linear(linears["in_proj_qkvz"], backend)
        self.in_proj_ba = build_linear(linears["in_proj_ba"], backend)
        self.conv1d = Convolution(heads.channels, heads.taps)
        self.recurrence = HookPoint()
        self.norm = RMSNorm(heads.value_dim, spec.norm_eps)
        self.out_proj = build_linear(linears["out_proj"], backend)

    def new_cache(self, table: AddressTable) -> StateCache:
        return StateCache(self.heads, table, self.index)

    def input_form(self, device: torch.device) -> InputForm:
        """The gates read the unquantized input."""
        return self.in_proj_qkvz.input_form(device)._replace(keep_original=True)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        heads = self.heads
        projected = self.in_proj_qkvz(x.handle, quantized=x.quantized)
        qkv, output_gates = projected.split([heads.channels, heads.outputs], 1)
        inputs = DeltaInputs(qkv, self.in_proj_ba(x.handle), self.conv1d.weight, self.A_log, self.dt_bias)
        read = self._recur(inputs, step)
        self.recurrence(read)
        normed = self.norm.of(read.view(-1, heads.value_dim), self.backend).view_as(read)
        form = self.out_proj.input_form(read.device)
        gated = swiglu(torch.cat([output_gates, normed], 1), form, self.backend)
        return self.out_proj(gated.handle, quantized=gated.quantized)

    def _recur(self, inputs: DeltaInputs, step: Pass) -> Tensor:
        if step.cache is None:
            assert isinstance(step.batch, PackedLayout)
            return delta_rule(inputs, self.heads, step.batch, self.backend)
        cache = step.cache.layers[self.index]
        assert isinstance(cache, StateCache)
        return self.backend.delta_rule_cached(inputs, cache, step.state_plan(step.cache.pool_of(cache)))
