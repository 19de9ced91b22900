"""What quantization does to each layer's weight and input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Backend
from fp4rl.formats import quantization_statistics
from fp4rl.formats.elements import E2M1_MAX
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.learner import Learner
from fp4rl.models import Decoder
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Operand
from fp4rl.response import Response

# Rounding in the outer scale must not make a block's own maximum look clipped.
_ROUNDING = 1 + 2.0**-20


def operand_statistics(
    x: Tensor, operand: Operand, backend: Backend, moments: Tensor | None = None, amax: Tensor | None = None
) -> dict[str, float]:
    """The relative squared error, and the shares of elements that decode to zero or are clipped by their block.

    `amax` is an input's static maximum.
    """
    if amax is not None:
        operand = replace(operand, outer="tensor")
    quantized = backend.quantize(x, operand, pack=True, seed=0, amax=amax, moments=moments)
    outer = 1.0 if quantized.scale is None else quantized.scale.unsqueeze(-1)
    found = quantization_statistics(x, quantized.expanded.float() * outer)
    clipped = 0
    if operand.format == "nvfp4" and quantized.block_scales is not None:
        ceilings = quantized.block_scales.float() * outer * (E2M1_MAX * _ROUNDING)
        clipped = int((x.abs().unflatten(-1, (-1, BLOCK)) > ceilings.unsqueeze(-1)).sum())
    size = max(x.numel(), 1)
    return {
        "error": found.relative_squared_error,
        "underflow": found.underflowed_elements / size,
        "saturation": clipped / size,
    }


@torch.no_grad()
def layer_statistics(
    model: Decoder, masters: Iterable[tuple[str, Tensor]], responses: Sequence[Response]
) -> Iterator[dict[str, Any]]:
    """A row for each quantized layer. Inputs are those of one extra forward pass over `responses`."""
    rows: dict[str, dict[str, Any]] = {}
    layers = dict(model.quantized_layers())

    def note(name: str, role: str, x: Tensor, operand: Operand, **calibration: Tensor | None) -> None:
        if operand.format != "bf16":
            row = rows.setdefault(name, {"layer": name})
            for key, value in operand_statistics(x, operand, model.backend, **calibration).items():
                row[f"{role}_{key}"] = value

    def observe(name: str, layer: QuantizedLayer, x: Tensor, *_: object) -> None:
        note(name, "input", x, layer.recipe.activation, amax=layer.store.input_amax)

    for parameter, master in masters:
        name = parameter.removesuffix(".weight")
        if name in layers:
            layer = layers[name]
            note(name, "weight", master.detach(), layer.recipe.weight, moments=layer.store.input_moments)
    tokens = sum(len(response.prompt_ids) + len(response) for response in responses)
    with observing_projections(model, observe):
        Learner(model, micro_batch_tokens=tokens).run(responses)
    return iter(rows.values())
