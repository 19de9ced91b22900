"""One decoder layer's projections."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends.reference import ReferenceBackend
from fp4rl.experiments.bench.session import Session
from fp4rl.experiments.bench.timing import Timing, check_close, speedup, time_alternately
from fp4rl.nn import Linear
from fp4rl.recipes import get_recipe

# Rounding the output to BF16, and FP8 tensor cores' short running sums.
_TOLERANCE = 5e-3
# So many layers that no weight is still in L2 when it is read again.
_COLD_LAYERS = 6


def _projections(session: Session, layers: int, packed_only: bool = False) -> list[Linear]:
    sizes = [(linear.inputs, linear.outputs) for linear in session.dense.layers[0].linears().values()]
    recipe = get_recipe(session.recipe("nvfp4-hopper"))
    projections = [
        Linear(*size, False, recipe, session.device, torch.bfloat16, backend=session.backend)
        for size in sizes * layers
    ]
    for projection in projections:
        projection.weight.normal_(std=0.02)
        projection.store.forms = "packed" if packed_only else "both"
        projection.sync()
    return projections


def _inputs(projections: list[Linear], tokens: int) -> list[Tensor]:
    return [p.weight.new_empty(tokens, p.in_features).normal_() for p in projections]


def _check(projection: Linear, x: Tensor, out: Tensor) -> None:
    reference = ReferenceBackend()
    recipe = projection.recipe
    rows = reference.quantize(x[:64], recipe.activation)
    operands = (rows, reference.quantize(projection.weight, recipe.weight))
    check_close(out[:64], reference.matmul(*operands, torch.float32, None, None), _TOLERANCE, "a projection")


@torch.no_grad()
def linear(session: Session) -> dict[str, Any]:
    projections = _projections(session, 1)
    pairs = list(zip(projections, _inputs(projections, session.sizes.layer_tokens), strict=True))
    for projection, x in pairs:
        _check(projection, x, projection(x))
    works = {
        projections[0].recipe.name: lambda: [projection(x) for projection, x in pairs],
        "torch BF16": lambda: [x @ projection.weight.T for projection, x in pairs],
    }
    ours, baseline = time_alternately(works, session.device, calls=10)
    operations = sum(2 * len(x) * projection.weight.numel() for projection, x in pairs)
    return speedup(ours, baseline) | {"tflops": operations / ours.seconds / 1e12}


def _for_one_layer(timing: Timing) -> Timing:
    return dataclasses.replace(timing, runs=[seconds / _COLD_LAYERS for seconds in timing.runs])


@torch.no_grad()
def _decode(session: Session, tokens: int, packed_only: bool = False) -> dict[str, Any]:
    projections = _projections(session, _COLD_LAYERS, packed_only)
    inputs = _inputs(projections, tokens)
    quantized = [p.quantize_input(x).quantized for p, x in zip(projections, inputs, strict=True)]
    for projection, x, activation in list(zip(projections, inputs, quantized, strict=True))[:4]:
        _check(projection, x, projection(x, quantized=activation))
    works = {
        projections[0].recipe.name: lambda: [
            p(x, quantized=q) for p, x, q in zip(projections, inputs, quantized, strict=True)
        ],
        "torch BF16": lambda: [x @ p.weight.T for p, x in zip(projections, inputs, strict=True)],
    }
    ours, baseline = time_alternately(works, session.device, calls=20, graph=True)
    return speedup(_for_one_layer(ours), _for_one_layer(baseline))


def decode_linear(session: Session) -> dict[str, Any]:
    return _decode(session, 16)


def decode_packed(session: Session) -> dict[str, Any]:
    return _decode(session, 16, packed_only=True)
