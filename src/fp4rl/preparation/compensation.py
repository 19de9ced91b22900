"""Moving the master weights so that their rounding errors cancel, after GPTQ (arXiv 2210.17323).

A matrix is rounded from left to right, a block of 16 columns at a time. The inputs are correlated, so later
columns can make up for most of a block's error. What is stored is each block just before its rounding: the
ordinary quantizer then arrives at the same codes, and training can go on from them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp4rl.backends import Backend, Dispatch
from fp4rl.formats.calibrated_scales import choose_calibrated
from fp4rl.formats.elements import round_e2m1
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.models import Decoder
from fp4rl.nn import QuantizedLayer
from fp4rl.preparation.moments import observe_inputs
from fp4rl.preparation.smoothing import smooth
from fp4rl.recipes import Operand
from fp4rl.response import Response

COMPENSATION_PROBLEMS = 768
# Matrices of one shape go through the columns together, since a GPU would wait for the launches of one.
_MOST_ELEMENTS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 29}


class _InputProducts:
    """Sums of x·xᵀ over tokens. They are of the quantized inputs, whose noise no weight should amplify."""

    def __init__(self, model: Decoder) -> None:
        self.backend = model.backend
        self.layers = {n: q for n, q in model.projections().items() if q.recipe.weight.format == "nvfp4"}
        self.sums: dict[str, Tensor] = {}
        self.tokens = defaultdict[str, Tensor](lambda: torch.zeros(1))

    def observe(self, name: str, _: QuantizedLayer, x: Tensor, dispatch: Dispatch | None, __: Tensor) -> None:
        if name not in self.layers:
            return
        x = self.backend.dequantize(self.backend.quantize(x, self.layers[name].recipe.activation))
        # Experts that read the layer's own input share its products, which then rest on all tokens.
        is_by_expert = dispatch is not None and dispatch.sources is None
        parts = x.split(dispatch.counts.tolist()) if dispatch is not None and is_by_expert else [x]
        if name not in self.sums:
            self.sums[name] = x.new_zeros(len(parts), x.shape[1], x.shape[1], dtype=torch.float32)
        self.tokens[name] = self.tokens[name] + torch.tensor([len(rows) for rows in parts])
        for total, rows in zip(self.sums[name], parts, strict=True):
            if x.is_cuda:
                total += torch.mm(rows.T, rows, out_dtype=torch.float32)
            else:
                total.addmm_(rows.T.float(), rows.float())


def _inverse_factor(products: Tensor, tokens: float) -> Tensor:
    """The upper triangle U with UᵀU the inverse of the damped mean products."""
    means = products.double() / max(tokens, 1)
    width = len(products)
    squares = means.diagonal()
    # With few tokens for its width, correlations are mostly chance, so they are given little weight.
    distrust = 1e-4 + (width / max(tokens, 1)) ** 2
    # By the median, since the first positions can make a few channels a million times larger than the rest.
    floor = 0.01 * (float(squares.median()) or float(squares.mean()) or 1.0)
    squares += distrust * squares + floor
    upper = torch.linalg.cholesky(means.flip(0, 1)).flip(0, 1)
    identity = torch.eye(width, dtype=means.dtype, device=means.device)
    # Rescaled, so that the moments that follow from it keep the size of mean squares.
    return torch.linalg.solve_triangular(upper, identity, upper=True).mul_((1 + distrust) ** 0.5).float()


def _rounded(blocks: Tensor, amax: Tensor, moments: Tensor, operand: Operand) -> Tensor:
    """What the quantizer makes of [matrices, N, 16]."""
    x, outer, weights = (
        t.expand(*blocks.shape[:2], -1).flatten(0, 1)[:, None] for t in (blocks, amax, moments)
    )
    scales, divided = choose_calibrated(x, outer, operand.scales, operand.block == "16x16", weights)
    return (round_e2m1(divided) * scales * (outer / operand.peak)).view_as(blocks)


def compensated(weights: Tensor, factors: Tensor, operand: Operand) -> tuple[Tensor, Tensor]:
    """New weights [matrices, N, K], and the moments [matrices, K] that they must be quantized with.

    A channel's moment is the part of its mean square that later channels cannot make up for.
    """
    sizes = weights.abs()
    amax = sizes.amax((1, 2) if operand.outer == "tensor" else 2, keepdim=True)
    # The largest weights stay as they are, and no other passes them, so that the outer scale is known beforehand.
    is_peak = sizes == amax
    moved = weights.clone()
    moments = weights.new_empty(len(weights), weights.shape[2])
    identity = torch.eye(BLOCK, device=weights.device)
    for start in range(0, weights.shape[2], BLOCK):
        here = slice(start, start + BLOCK)
        later = slice(start + BLOCK, None)
        whitening = torch.linalg.solve_triangular(factors[:, here, here], identity, upper=True)
        moments[:, here] = whitening.square().sum(-1)
        kept = torch.where(is_peak[..., here], weights[..., here], moved[..., here].clamp(-amax, amax))
        rounded = _rounded(kept, amax, moments[:, None, here], operand)
        moved[..., later].baddbmm_(
            (moved[..., here] - rounded) @ whitening, factors[:, here, later], alpha=-1
        )
        moved[..., here] = kept
    return moved, moments


def _batches(layers: dict[str, QuantizedLayer]) -> Iterator[list[str]]:
    alike = defaultdict[object, list[str]](list)
    for name, layer in layers.items():
        alike[layer.weight.shape, layer.recipe.weight].append(name)
    for names in alike.values():
        weight = layers[names[0]].weight
        size = weight.numel() // weight.shape[-2] * sum(weight.shape[-2:])
        count = max(_MOST_ELEMENTS_AT_ONCE[weight.device.type] // size, 1)
        yield from (names[start : start + count] for start in range(0, len(names), count))


@torch.no_grad()
def compensate(model: Decoder, responses: Sequence[Response], backend: Backend) -> Iterator[int]:
    """Smooths and moves a calibrated model's masters, and syncs it. Yields how many projections are done.

    `backend` runs the masters in BF16, to measure their inputs.
    """
    smooth(model)
    products = _InputProducts(model)
    moments = model.input_moments()
    done = 0
    observe_inputs(model.twin("bf16", backend, sync=False), responses, products.observe)
    for names in _batches(products.layers):
        yield done
        masters = [products.layers[name].weight for name in names]
        stacks = [master.view(-1, *master.shape[-2:]) for master in masters]
        factors = [
            torch.stack(list(map(_inverse_factor, products.sums.pop(name), products.tokens[name].tolist())))
            for name in names
        ]
        each = torch.cat([factor.expand(len(stacks[0]), -1, -1) for factor in factors])
        results = compensated(torch.cat(stacks), each, products.layers[names[0]].recipe.weight)
        for name, master, weight, moment in zip(
            names, masters, *(r.chunk(len(names)) for r in results), strict=True
        ):
            master.copy_(weight.view_as(master))
            moments[name] = moment.view_as(moments[name]).clone()
        done += len(names)
    model.set_input_moments(moments)
    model.sync()
