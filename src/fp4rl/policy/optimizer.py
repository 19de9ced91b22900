"""AdamW, or plain SGD, on the FP32 master weights, and the schedule of its learning rate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.models import ModelConfig

MOMENTS = ("exp_avg", "exp_avg_sq")
OptimizerName = Literal["adamw", "sgd"]
# By the most weights that a model may have. The first suits a 1.7B, and harmed a 3B in RL and in distillation.
# The second suits that 3B in both. The last is the TRIAGE paper's, for 4B to 30B.
_DEFAULT_RATES = {2e9: 1e-5, 4e9: 3e-6, math.inf: 1e-6}


def adapter_rate(lr: float) -> float:
    """Adapters learn best at about ten times the rate that suits full training."""
    return float(f"{10 * lr:.6g}")


def default_rate(model: ModelConfig, has_adapters: bool) -> float:
    rate = next(rate for most, rate in _DEFAULT_RATES.items() if model.matrix_weights <= most)
    return adapter_rate(rate) if has_adapters else rate


@dataclass(frozen=True)
class Schedule:
    """A learning rate that rises linearly over the first steps, and falls linearly towards 0 over the last."""

    peak: float
    steps: int
    warmup_steps: int = 0
    decay_steps: int = 0

    def rate(self, step: int) -> float:
        """Steps count from 1."""
        share = min(1, step / max(self.warmup_steps, 1))
        if self.decay_steps:
            steps_left = max(self.steps - step + 1, 0)
            share = min(share, steps_left / self.decay_steps)
        return self.peak * share


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: OptimizerName = "adamw"
    """`sgd` has no momentum and no state, and needs a far higher learning rate."""
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.1
    """Applies to matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are scaled down to this norm. 0 switches that off."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "weight_decay", "max_grad_norm")
        require_choice("optimizer", self.optimizer, get_args(OptimizerName))
        for field in ("beta1", "beta2"):
            require_setting(self, field, 0 <= getattr(self, field) < 1, "be at least 0 and below 1")


class Optimizer:
    def __init__(self, parameters: dict[str, Tensor], settings: OptimizerSettings) -> None:
        self.parameters = parameters
        self.settings = settings
        groups = [
            {
                "params": [p for p in parameters.values() if p.dim() > 1],
                "weight_decay": settings.weight_decay,
            },
            {"params": [p for p in parameters.values() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.inner: torch.optim.Optimizer
        self.kinds: tuple[str, ...]
        """The names of the tensors that it keeps for each parameter."""
        if settings.optimizer == "adamw":
            self.inner = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), fused=True)
            self.kinds = MOMENTS
        else:
            self.inner = torch.optim.SGD(groups, fused=True)
            self.kinds = ()
        # Allocated now, so that the first rollout sees how much memory is really free.
        for parameter in parameters.values():
            if parameter.requires_grad:
                self.inner.state[parameter] = {kind: torch.zeros_like(parameter) for kind in self.kinds}
        self.set_updates(0)

    def set_updates(self, updates: int) -> None:
        self.updates = updates
        for parameter, state in self.inner.state.items():
            state["step"] = torch.full((), updates, dtype=torch.float32, device=parameter.device)

    def moments(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        state = self.inner.state
        return ((name, state[p][kind]) for name, p in self.parameters.items() if p in state)

    def step(self, norm: Tensor, lr: float) -> None:
        """Apply the gradients, whose norm is `norm`."""
        for group in self.inner.param_groups:
            group["lr"] = lr
        if self.settings.max_grad_norm:
            # The fused kernel divides by grad_scale as it reads, which saves a pass over the gradients.
            self.inner.grad_scale = (norm / self.settings.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.inner.step()
        self.updates += 1

    def discard_gradients(self) -> None:
        self.inner.zero_grad(set_to_none=True)
