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
        self.gating = spec.gating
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
        gated = self.gate_up_proj.feed(
            lambda gate_up: swiglu(gate_up, form, backend, self.gating), x, recomputes
        )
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
        self.shared_expert = None if spec.shared is None else DenseMLP(spec.shared, backend)

    def input_form(self, device: torch.device) -> InputForm:
        """The router reads the unquantized input."""
        return self.gate_up_proj.input_form(device)._replace(keep_original=True)

    def forward(self, x: Activation, step: Pass) -> Tensor:
        logits = self.gate(x.handle, dtype=torch.float32)
        count = self.spec.count
        forced = step.routes.forced.get(self.index)
        choices, gates = route(
            logits[:, :count].contiguous(), self.spec.top_k, self.spec.renormalize, forced, self.backend
        )
        step.routes.chosen[self.index] = choices
        self.routing(choices, gates)
        routed = run_experts(x, choices, gates, self.gate_up_proj, self.down_proj)
        if self.shared_expert is None:
            return routed
        shared = self.shared_expert(self._shared_input(x, self.shared_expert), step)
        # In FP64, because a CPU's FP32 sigmoid depends on where in a tensor a number lies.
        return torch.addcmul(routed, logits[:, count:].double().sigmoid().float().bfloat16(), shared)

    def _shared_input(self, x: Activation, shared: DenseMLP) -> Activation:
        """Quantized anew only if the two kinds of experts want different forms."""
        device = x.handle.device
        if shared.input_form(device)._replace(keep_original=True) == self.input_form(device):
            return x
        return shared.gate_up_proj.quantize_input(x.handle)
