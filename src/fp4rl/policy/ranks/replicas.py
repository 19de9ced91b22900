"""Adapters on several ranks. They are small, so every rank holds all of them and takes the same step."""

import contextlib
from collections.abc import Iterator

import torch

from fp4rl.policy.masters import MasterWeights
from fp4rl.policy.ranks.world import World


class ReplicatedAdapters(MasterWeights):
    def __init__(self, own: MasterWeights, world: World) -> None:
        super().__init__(own.model, own.sampler_model, world)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        yield
        parameters = list(self.parameters.values())
        if not self.world.any(any(p.grad is not None for p in parameters)):
            return
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        sums = self.world.sum(flat, "gradients").split([p.numel() for p in parameters])
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient.view_as(parameter).clone()
