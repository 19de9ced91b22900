"""A sampler whose weights are off by a fixed error: the published way to provoke a collapse."""

from pathlib import Path

import torch
from torch import Tensor

from fp4rl.models import Decoder
from fp4rl.models.nvfp4_files import open_weights
from fp4rl.models.parameters import read_parameters
from fp4rl.train.state.masters import MasterWeights


class NoisyWeights(MasterWeights):
    """The sampler's weights are W + size · W₀ · N(0, 1), drawn once for each element. W₀ is in `start`."""

    def __init__(self, model: Decoder, sampler_model: Decoder, start: Path, size: float, seed: int) -> None:
        """`sampler_model` has master weights of its own, which are overwritten."""
        super().__init__(model, sampler_model)
        generator = torch.Generator().manual_seed(seed)
        self.errors = {
            name: first.mul_(torch.randn(first.shape, generator=generator).to(first.device)).mul_(size)
            for name, first in read_parameters(open_weights(start), model)
        }

    @torch.no_grad()
    def sync(self, learner_only: bool = False) -> Tensor:
        if not learner_only:
            for name, error in self.errors.items():
                torch.add(self.parameters[name], error, out=self.sampler_model.get_parameter(name))
        return super().sync(learner_only)
