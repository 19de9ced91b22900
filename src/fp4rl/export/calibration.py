"""The largest input of each projection, from which serving engines take static activation scales."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Dispatch
from fp4rl.errors import Fp4rlError
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.files.static_scales import static_amax
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.response import Response


class Calibration(NamedTuple):
    amax: dict[str, Tensor]
    """FP32 [1] by layer. A layer's experts share one, because engines reduce theirs to the largest anyway."""
    idle_experts: dict[str, list[int]]
    """Experts that no token chose, whose scale therefore rests on the other experts' inputs alone."""


def calibrate(model: Decoder, responses: Sequence[Response], layers: Container[str]) -> Calibration:
    """For these `layers`. A model that has static scales keeps them, and `responses` are not read."""
    if trained := static_amax(model):
        return Calibration(trained, {})
    amax: dict[str, Tensor] = {}
    counts: dict[str, Tensor] = {}

    def observe(name: str, layer: QuantizedLayer, x: Tensor, dispatch: Dispatch | None, _: Tensor) -> None:
        if name in layers:
            largest = x.abs().max().float().view(1)
            amax[name] = torch.maximum(amax.get(name, largest), largest)
            if dispatch is not None and name.endswith("down_proj"):
                counts[name] = counts.get(name, 0) + dispatch.counts

    with observing_projections(model, observe):
        Learner(model).run(responses)
    for name, largest in amax.items():
        if not largest.isfinite():
            raise Fp4rlError(
                f"the input of {name} is not finite, so it has no scale. Export an earlier checkpoint."
            )
    idle = {
        name.removesuffix(".down_proj"): (seen == 0).nonzero().flatten().tolist()
        for name, seen in counts.items()
    }
    return Calibration(amax, {name: experts for name, experts in idle.items() if experts})
