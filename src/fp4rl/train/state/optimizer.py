"""AdamW on the FP32 master weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.errors import require_at_least, require_setting
from fp4rl.models import Decoder

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    lr: float = 1e-6
    """The learning rate."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises linearly."""
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.1
    """Applies to matrices only."""
    max_grad_norm: float = 1.0
    """Gradients are scaled down to this norm. 0 switches that off."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "lr", "warmup_steps", "weight_decay", "max_grad_norm")
        for field in ("beta1", "beta2"):
            require_setting(self, field, 0 <= getattr(self, field) < 1, "be at least 0 and below 1")


class Optimizer:
    def __init__(
        self, model: Decoder, settings: OptimizerSettings, parameters: dict[str, Tensor] | None = None
    ) -> None:
        """`parameters` replace the model's own, where those are sharded."""
        self.model, self.settings = model, settings
        self.parameters = parameters or model.master_parameters()
        groups = [
            {
                "params": [p for p in self.parameters.values() if (p.dim() > 1) == decays],
                "weight_decay": settings.weight_decay * decays,
            }
            for decays in (True, False)
        ]
        self.adam = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), fused=True)
        # Allocated now, so that the first rollout sees how much memory is really free.
        for parameter in (p for p in self.parameters.values() if p.requires_grad):
            self.adam.state[parameter] = {name: torch.zeros_like(parameter) for name in MOMENTS}
        self.set_updates(0)

    def set_updates(self, updates: int) -> None:
        self.updates = updates
        for state in self.adam.state.values():
            state["step"] = torch.full((), updates, dtype=torch.float32, device=self.model.device)

    def moments(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        state = self.adam.state
        return ((name, state[p][kind]) for name, p in self.parameters.items() if p in state)

    def step(self, norm: Tensor, step: int) -> None:
        """Apply the gradients, whose norm is `norm`, at the learning rate of `step` (from 1), and free them."""
        settings = self.settings
        for group in self.adam.param_groups:
            group["lr"] = settings.lr * min(1, step / max(settings.warmup_steps, 1))
        if settings.max_grad_norm:
            # The fused kernel divides by grad_scale as it reads, which saves a pass over the gradients.
            self.adam.grad_scale = (norm / settings.max_grad_norm).clamp(min=1)  # type: ignore[attr-defined]
        self.adam.step()
        self.updates += 1
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self.adam.zero_grad(set_to_none=True)
