"""The FP32 master weights, when one process holds all of them."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fp4rl.learner.memory import missing_gradient_bytes
from fp4rl.models import Decoder


class MasterWeights:
    """`model` is the learner's decoder, and `sampler_model` the same one unless its recipe differs."""

    def __init__(self, model: Decoder, sampler_model: Decoder | None = None) -> None:
        self.model, self.sampler_model = model, sampler_model or model
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        """What the optimizer updates."""

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Surrounds the backward passes of one update. Afterwards `parameters` hold its gradients."""
        yield

    def gradient_bytes(self) -> int:
        """What gradients will take beside a micro-batch, beyond what they hold now."""
        return missing_gradient_bytes(self.parameters.values())

    def gradient_norm(self) -> Tensor | None:
        """None if nothing was differentiated."""
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        return torch.nn.utils.get_total_norm(gradients) if gradients else None

    def sync(self, learner_only: bool = False) -> Tensor:
        """Quantize in place. Returns the share of the first synced model's FP4 codes that changed."""
        changed = [model.sync() for model in self._to_sync(learner_only)]
        return changed[0]

    def _to_sync(self, learner_only: bool) -> list[Decoder]:
        return [self.model] if learner_only else list(dict.fromkeys([self.sampler_model, self.model]))

    def whole(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """From tensors shaped like `parameters` to the model's full shapes, one at a time."""
        return iter(tensors)

    def part(self, name: str, whole: Tensor) -> Tensor:
        """The inverse of whole()."""
        return whole
