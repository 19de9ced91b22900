"""Moving a matrix's weights so that their rounding errors cancel, after GPTQ (arXiv 2210.17323).

A matrix is rounded from left to right, a block of 16 columns at a time. The inputs are correlated, so later
columns can make up for most of a block's error. What is stored is each block just before its rounding: the
ordinary quantizer then arrives at the same codes, and training can go on from them.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp4rl.backends.graphs import capturing
from fp4rl.formats.calibrated_scales import choose_calibrated
from fp4rl.formats.elements import round_e2m1
from fp4rl.formats.scale_rules import BLOCK
from fp4rl.recipes import Operand


def inverse_factor(products: Tensor, tokens: float) -> Tensor:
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


def _as_graph(function: Callable[..., Tensor], *examples: Tensor) -> Callable[..., Tensor]:
    """The same kernels in one launch, for arguments shaped like `examples`. Each call overwrites the last result."""
    inputs = [example.new_zeros(example.shape) for example in examples]
    # A first call outside the graph uploads the tables of scales.
    function(*inputs)
    with capturing() as graph:
        output = function(*inputs)

    def replay(*arguments: Tensor) -> Tensor:
        for buffer, argument in zip(inputs, arguments, strict=True):
            buffer.copy_(argument)
        graph.replay()
        return output

    return replay


def compensated(weights: Tensor, factors: Tensor, operand: Operand) -> tuple[Tensor, Tensor]:
    """New weights [matrices, N, K], and the moments [matrices, K] that they must be quantized with.

    A channel's moment is the part of its mean square that later channels cannot make up for.
    """
    sizes = weights.abs()
    amax = sizes.amax((1, 2) if operand.outer == "tensor" else 2, keepdim=True)
    # The largest weights stay as they are, and no other passes them, so that the outer scale is known beforehand.
    is_peak = sizes == amax
    del sizes
    moved = weights.clone()
    moments = weights.new_empty(len(weights), weights.shape[2])
    identity = torch.eye(BLOCK, device=weights.device)
    round_block: Callable[..., Tensor] = functools.partial(_rounded, operand=operand)
    if weights.is_cuda:
        # Rounding a block is over a hundred small kernels, which take longer to launch than to run.
        round_block = _as_graph(round_block, weights[..., :BLOCK], amax, moments[:, None, :BLOCK])
    for start in range(0, weights.shape[2], BLOCK):
        here = slice(start, start + BLOCK)
        later = slice(start + BLOCK, None)
        whitening = torch.linalg.solve_triangular(factors[:, here, here], identity, upper=True)
        moments[:, here] = whitening.square().sum(-1)
        kept = torch.where(is_peak[..., here], weights[..., here], moved[..., here].clamp(-amax, amax))
        rounded = round_block(kept, amax, moments[:, None, here])
        moved[..., later].baddbmm_(
            (moved[..., here] - rounded) @ whitening, factors[:, here, later], alpha=-1
        )
        moved[..., here] = kept
    return moved, moments
