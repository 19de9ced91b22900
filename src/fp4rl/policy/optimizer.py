"""AdamW, or plain SGD, on the FP32 master weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from fp4rl.errors import require_at_least, require_choice, require_setting
from fp4rl.models import Decoder

MOMENTS = ("exp_avg", "exp_avg_sq")
OptimizerName = Literal["adamw", "sgd"]
DEFAULT_LR, DEFAULT_DISTILLATION_LR = 1e-6, 1e-5


def adapter_rate(lr: float) -> float:
    """Adapters learn best at about ten times the rate that suits full training."""
    return float(f"{10 * lr:.6g}")


def chosen_rate(lr: float, has_adapters: bool) -> float:
    """A default is told by its identity, so that an equal rate which someone typed stays as it is."""
    return adapter_rate(lr) if has_adapters and (lr is DEFAULT_LR or lr is DEFAULT_DISTILLATION_LR) else lr


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: float = DEFAULT_LR
    """The learning rate. With adapters, the default is ten times higher."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises linearly."""
    decay_steps: int = 0
    """The last steps, over which the learning rate falls linearly towards 0."""
    optimizer: OptimizerName = "adamw"
    """`sgd` has no momentum and no state, and needs a far higher learning rate."""
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.1
    """Applies to matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are scaled down to this norm. 0 switches that off."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "lr", "warmup_steps", "decay_steps", "weight_decay", "max_grad_norm")
        require_choice("optimizer", self.optimizer, get_args(OptimizerName))
        for field in ("beta1", "beta2"):
            require_setting(self, field, 0 <= getattr(self, field) < 1, "be at least 0 and below 1")


class Optimizer:
    def __init__(
        self,
        model: Decoder,
        settings: OptimizerSettings,
        parameters: dict[str, Tensor] | None = None,
        steps: int = 0,
    ) -> None:
        """`parameters` replace the model's own, where those are sharded. A decay ends after `steps`."""
        self.model, self.settings, self.steps = model, settings, steps
        self.lr = chosen_rate(settings.lr, model.lora is not None)
        self.parameters = parameters or model.master_parameters()
        groups = [
            {
                "params": [p for p in self.parameters.values() if (p.dim() > 1) == decays],
                "weight_decay": settings.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        self.kinds = MOMENTS if settings.optimizer == "adamw" else ()
        """The names of the tensors that it keeps for each parameter."""
        self.inner = (
            torch.optim.AdamW(groups, self.lr, (settings.beta1, settings.beta2), fused=True)
            if self.kinds
            else torch.optim.SGD(groups, self.lr, fused=True)
        )
        self.adam = self.inner  # Its released name.
        # Allocated now, so that the first rollout sees how much memory is really free.
        for parameter in (p for p in self.parameters.values() if p.requires_grad):
            self.inner.state[parameter] = {name: torch.zeros_like(parameter) for name in self.kinds}
        self.set_updates(0)

    def set_updates(self, updates: int) -> None:
        self.updates = updates
        for state in self.inner.state.values():
            state["step"] = torch.full((), updates, dtype=torch.float32, device=self.model.device)

    def moments(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        state = self.inner.state
        return ((name, state[p][kind]) for name, p in self.parameters.items() if p in state)

    def step(self, norm: Tensor, step: int) -> None:
        """Apply the gradients, whose norm is `norm`, at the learning rate of `step` (from 1), and free them."""
        settings = self.settings
        share = min(1, step / max(settings.warmup_steps, 1))
        if settings.decay_steps:
            share = min(share, max(self.steps - step + 1, 0) / settings.decay_steps)
        for group in self.inner.param_groups:
            group["lr"] = self.lr * share
        if settings.max_grad_norm:
            # The fused kernel divides by grad_scale as it reads, which saves a pass over the gradients.
            self.inner.grad_scale = (norm / settings.max_grad_norm).clamp(min=1)  # type: ignore[union-attr]
        self.inner.step()
        self.updates += 1
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self.inner.zero_grad(set_to_none=True)
