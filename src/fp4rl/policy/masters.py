"""The FP32 master weights, when one process holds all of them."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp4rl.formats.elements import count_changed_codes
from fp4rl.learner.memory import missing_gradient_bytes
from fp4rl.models import Decoder
from fp4rl.models.adapters.frozen import base_folder, in_other_precision, streamed_bf16
from fp4rl.models.files.nvfp4 import open_weights
from fp4rl.models.files.parameters import read_parameters
from fp4rl.models.network.decoder import WeightStorage
from fp4rl.policy.ranks.world import World
from fp4rl.recipes import Recipe


class MasterWeights:
    """`model` is the learner's decoder, and `sampler_model` the same one unless its recipe differs."""

    def __init__(
        self, model: Decoder, sampler_model: Decoder | None = None, world: World | None = None
    ) -> None:
        self.model = model
        self.sampler_model = sampler_model or model
        self.world = world or World(model.device)
        self.parameters = model.master_parameters()
        """What the optimizer updates."""
        self._sampled_codes: list[Tensor] = []

    @staticmethod
    def sampling_in(recipe: Recipe, model: Decoder, storage: WeightStorage) -> "MasterWeights":
        other = None if recipe == model.recipe else in_other_precision(model, recipe, storage=storage)
        return MasterWeights(model, other)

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
        """Quantize in place. Returns the share of FP4 codes that changed: the sampler's since it last sampled,
        or with `learner_only`, which is for between a rollout's updates, the learner's since its last sync.
        """
        if learner_only:
            if self.sampler_model is self.model and not self._sampled_codes:
                # On the host, because the update has filled the GPU.
                self._sampled_codes = [codes.to("cpu", copy=True) for codes in self.model.changing_codes()]
            return self.model.sync()
        changed = self.sampler_model.sync()
        if self.sampler_model is not self.model:
            self.model.sync()
        sampled = self._sampled_codes
        self._sampled_codes = []
        if sampled:
            pairs = zip(sampled, self.model.changing_codes(), strict=True)
            counts = torch.stack([count_changed_codes(before.to(now.device), now) for before, now in pairs])
            changed = counts.sum().double() / (2 * sum(codes.numel() for codes in sampled))
        return changed

    def in_bf16(self) -> Decoder:
        """A decoder that rounds each master as it reads it. So it takes no memory, and needs no sync."""
        model = self.model
        if model.lora is None:
            return model.twin("bf16", model.backend, sync=False)
        streamed = streamed_bf16(
            base_folder(model), Decoder(model.config, "bf16", model.device, model.backend), model
        )
        streamed.set_adapters(model.lora, model.adapters())
        return streamed

    def whole(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """From tensors shaped like `parameters` to the model's full shapes, one at a time."""
        return iter(tensors)

    def part(self, name: str, whole: Tensor) -> Tensor:
        """The inverse of whole()."""
        return whole


class NoisyWeights(MasterWeights):
    """A sampler whose weights are off by a fixed error: the published way to provoke a collapse.

    They are W + size · W₀ · N(0, 1), drawn once for each element. W₀ is in `start`.
    """

    def __init__(self, model: Decoder, sampler_model: Decoder, start: Path, size: float, seed: int) -> None:
        """`sampler_model` has master weights of its own, which are overwritten."""
        super().__init__(model, sampler_model)
        generator = torch.Generator().manual_seed(seed)
        self.errors = {
            name: first.mul_(torch.randn(first.shape, generator=generator).to(first.device)).mul_(size)
            for name, first in read_parameters(open_weights(start), model)
        }
        self.sync()

    @torch.no_grad()
    def sync(self, learner_only: bool = False) -> Tensor:
        if not learner_only:
            for name, error in self.errors.items():
                torch.add(self.parameters[name], error, out=self.sampler_model.get_parameter(name))
        return super().sync(learner_only)
