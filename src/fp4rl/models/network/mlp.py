"""The MLPs: dense, and with experts."""

import torch
from torch import Tensor

from fp4rl.backends import Backend
from fp4rl.models.architecture.specs import DenseMLPSpec, ExpertMLPSpec
from fp4rl.models.network.layers import HookPoint, build_grouped_linear, build_linear
from fp4rl.models.network.passes import Pass
from fp4rl.nn import Activation
from fp4rl.nn.activation import InputForm, swiglu
from fp4rl.nn.routing import route, run_experts


class DenseMLP(torch.nn.Module):
    def __init__(self, spec: DenseMLPSpec, backend: Backend) -> None:
        super().__init__()
        linears = spec.linears()
        self.gate_up_proj = build_linear(linears["gate_up_proj"], backend)
        self.down_proj = build_linear(linears["down_proj"], backend)

    def input_form(self, device: torch.device) -> InputForm:
        return self.gate_up_proj.input_form(device)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        form = self.down_proj.input_form(x.handle.device)
        backend = self.down_proj.backend_on(x.handle.device)
        # gate_up is nearly half of what a layer saves, and one product brings it back.
        recomputes = step.recompute == "mlp"
        gated = self.gate_up_proj.feed(lambda gate_up: swiglu(gate_up, form, backend), x, recomputes)
        return self.down_proj(gated.handle, quantized=gated.quantized)


class ExpertMLP(torch.nn.Module):
    def __init__(self, spec: ExpertMLPSpec, index: int, backend: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.index = index
        self.backend = backend
        self.routing = HookPoint()
        linears = spec.linears()
        self.gate = build_linear(linears["gate"], backend)
        self.gate_up_proj = build_grouped_linear(linears["gate_up_proj"], backend)
        self.down_proj = build_grouped_linear(linears["down_proj"], backend)

    def input_form(self, device: torch.device) -> InputForm:
        """The router reads the unquantized input."""
        return self.gate_up_proj.input_form(device)._replace(keep_original=True)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        logits = self.gate(x.handle, dtype=torch.float32)
        forced = step.routes.forced.get(self.index)
        choices, gates = route(logits, self.spec.top_k, self.spec.renormalize, forced, self.backend)
        step.routes.chosen[self.index] = choices
        self.routing(choices, gates)
        return run_experts(x, choices, gates, self.gate_up_proj, self.down_proj)
