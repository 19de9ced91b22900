"""Quantized products for modules that hold their matrices in other ways than torch.nn.Linear does."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Dispatch
from fp4rl.errors import UsageError
from fp4rl.nn.compiled import outside_graphs
from fp4rl.nn.routing import run_experts
from fp4rl.nn.weight import QuantizedLayer


class BorrowedWeight(QuantizedLayer):
    """A layer over another module's parameter. It owns nothing, so the state dict keeps its keys."""

    def __init__(self, owner: torch.nn.Module, attribute: str, transposed: bool = False) -> None:
        super().__init__()
        # In a tuple, the owner does not become its own child's child.
        self._owner = (owner,)
        self.attribute = attribute
        self._transposed = transposed

    @property
    def parameter(self) -> Tensor:
        return getattr(self._owner[0], self.attribute)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.parameter.mT if self._transposed else self.parameter

    @property
    def bias(self) -> Tensor | None:
        return getattr(self._owner[0], "bias", None)

    def forward(self, input: Tensor, counts: Any = None, **options: Any) -> Tensor:  # type: ignore[override]
        if isinstance(counts, Dispatch):
            return super().forward(input, counts, **options)
        return self.multiply(self.as_rows(input, self.weight.shape[-1]), counts, **options)

    def drop_master(self) -> None:
        raise UsageError(
            f"{type(self._owner[0]).__name__} owns this weight. Freeze it with requires_grad_(False)."
        )


@outside_graphs
def _fused_experts(
    gate_up: BorrowedWeight,
    down: BorrowedWeight,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    x = gate_up.quantize_input(gate_up.as_rows(hidden_states, gate_up.weight.shape[-1]))
    out = run_experts(x, top_k_index.int().contiguous(), top_k_weights.float().contiguous(), gate_up, down)
    return out.to(hidden_states.dtype).view_as(hidden_states)


def _sorted_experts(layer: BorrowedWeight, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
    return layer(inputs, torch.as_tensor(expert_size, dtype=torch.int32, device=inputs.device))


def _transposed_linear(layer: BorrowedWeight, x: Tensor) -> Tensor:
    return layer(x).view(*x.shape[:-1], layer.weight.shape[0])


def _is_swiglu_experts(module: Any) -> bool:
    """transformers' layout: gate_up_proj [E, 2I, H] with the gate's rows first, and down_proj [E, H, I]."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return False
    experts, width, hidden = shapes["down_proj"]
    if shapes["gate_up_proj"] != (experts, 2 * hidden, width) or getattr(module, "is_transposed", False):
        return False
    # Some models interleave or clamp the halves, so the gate is judged by what it computes.
    probe = torch.linspace(-20, 20, 2 * hidden, device="cpu")[None]
    gate, up = probe.chunk(2, dim=-1)
    activation = getattr(module, "act_fn", torch.neg)
    gated = module._apply_gate(probe) if hasattr(module, "_apply_gate") else activation(gate) * up
    return bool(torch.allclose(gated, torch.nn.functional.silu(gate) * up))


def borrowed_weights(module: torch.nn.Module) -> dict[str, BorrowedWeight]:
    """The matrices of a module that adapt() can take over, by attribute. Empty for any other module."""
    if _is_swiglu_experts(module):
        return {name: BorrowedWeight(module, name) for name in ("gate_up_proj", "down_proj")}
    kind = type(module).__name__
    if kind == "Conv1D" or kind.endswith("ParallelExperts"):
        return {"weight": BorrowedWeight(module, "weight", transposed=kind == "Conv1D")}
    return {}


def adapt(module: torch.nn.Module, layers: dict[str, BorrowedWeight]) -> None:
    for attribute, layer in layers.items():
        module.add_module(f"quantized_{attribute}", layer)
    forward: Any
    if len(layers) == 2:
        forward = _fused_experts
    elif layers["weight"].weight.dim() == 2:
        forward = _transposed_linear
    else:
        forward = _sorted_experts
    module.forward = functools.partial(forward, *layers.values())
