"""Measuring the mean square of each projection's input channels, and the mean of each key channel."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends import Dispatch, Heads
from fp4rl.errors import Fp4rlError
from fp4rl.models import Decoder
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.preparation.layerwise import pass_by_layer
from fp4rl.response import Response

CALIBRATION_PROBLEMS = 256
FEW_TOKENS = 64
"""An expert that saw fewer makes up the difference with the mean over its whole layer."""


class Moments(NamedTuple):
    by_projection: dict[str, Tensor]
    tokens: int
    pooled_experts: dict[str, list[int]]
    """By layer, the experts that saw few tokens."""
    key_means: Tensor


def _means(sums: Tensor, counts: Tensor) -> Tensor:
    if sums.dim() == 1:
        return sums / counts
    missing = (FEW_TOKENS - counts).clamp(min=0)
    return (sums + missing[:, None] * (sums.sum(0) / counts.sum())) / (counts + missing)[:, None]


@contextlib.contextmanager
def _summing_keys(model: Decoder) -> Iterator[Tensor]:
    """After the rotation, which leaves a mean only to the slow channels."""
    sums = torch.zeros(model.config.key_means_shape, dtype=torch.float64, device=model.device)

    def add(own: Tensor, heads: Heads, _: object, shown: tuple[Tensor, ...]) -> None:
        keys = heads.split(shown[0])[1]
        own += keys.sum(0, dtype=torch.float64)

    with contextlib.ExitStack() as hooks:
        for row, mixer in enumerate(model.attentions()):
            hook = functools.partial(add, mixer.key_means_in(sums[row]), mixer.heads)
            hooks.enter_context(mixer.rotary.register_forward_pre_hook(hook))
        yield sums


def measure_moments(model: Decoder, responses: Sequence[Response]) -> Moments:
    """Every position counts. The first ones hold activations that dwarf all others, and rounding must spare them."""
    sums: dict[str, Tensor] = {}
    counts: dict[str, Tensor] = {}

    def observe(name: str, _: QuantizedLayer, x: Tensor, dispatch: Dispatch | None, __: Tensor) -> None:
        squares = x.float().square()
        if dispatch is None:
            total = squares.sum(0)
            count = torch.tensor(len(x))
        else:
            by_expert = squares if dispatch.sources is None else squares[dispatch.sources]
            total = torch.stack([rows.sum(0) for rows in by_expert.split(dispatch.counts.tolist())])
            count = dispatch.counts.long()
        sums[name] = sums.get(name, 0) + total.double()
        counts[name] = counts.get(name, 0) + count

    with _summing_keys(model) as key_sums, observing_projections(model, observe):
        for _ in pass_by_layer(model, responses):
            pass
    means = {name: _means(sums[name], counts[name]).float() for name in sums}
    for name, mean in means.items():
        if not mean.isfinite().all():
            raise Fp4rlError(f"the input of {name} is not finite in BF16, so the model cannot be calibrated.")
    pooled_experts = {}
    for name, linear in model.config.projections.items():
        if linear.experts and linear.writes_stream:
            few = (counts[name] < FEW_TOKENS).nonzero().flatten().tolist()
            if few:
                pooled_experts[name.rpartition(".")[0]] = few
    # The first projection belongs to a mixer, which sees every token once.
    tokens = int(next(iter(counts.values())))
    return Moments(means, tokens, pooled_experts, (key_sums / tokens).float())
