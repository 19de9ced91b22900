"""Corrections for the gap other than TRIAGE's, each a pure function. ρ = exp(gap) is the mismatch ratio."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp4rl.objectives.tokens import Tokens

_LEAST_MASS = 1e-6


def truncated_weights(ratio: Tensor, cap: float) -> Tensor:
    return ratio.clamp(max=cap)


def icepop_weights(ratio: Tensor, low: float, high: float) -> Tensor:
    """ρ inside the band, and 0 outside."""
    return torch.where((ratio >= low) & (ratio <= high), ratio, 0)


def mean_gaps(tokens: Tokens) -> Tensor:
    """[B, 1]."""
    return tokens.gap.sum(1, keepdim=True) / tokens.mask.sum(1, keepdim=True).clamp(min=1)


def sequence_mask(tokens: Tokens, threshold: float) -> Tensor:
    """[B, 1]: 0 for a bad response whose mean gap is below -threshold (DeepSeek-V3.2), and else 1."""
    return (~((tokens.advantages < 0) & (-mean_gaps(tokens) > threshold))).to(tokens.gap.dtype)


def centered_scores(
    tokens: Tokens, top_logprobs: Tensor, sampler_top_logprobs: Tensor, weight: Callable[[Tensor], Tensor]
) -> Tensor:
    """Score centering's token losses (arXiv 2609.20807). The two [B, T, count] are for the sampler's top tokens."""
    mask = tokens.mask[..., None]
    live, sampled = (
        torch.where(mask, side, 0).to(tokens.logprobs.dtype) for side in (top_logprobs, sampler_top_logprobs)
    )
    with torch.no_grad():
        p = live.exp()
        q = sampled.exp()
        kappa = (1 - q.sum(-1, keepdim=True)).clamp(min=_LEAST_MASS) / (1 - p.sum(-1, keepdim=True)).clamp(
            min=_LEAST_MASS
        )
        expected = q * weight((live - sampled).exp()) - kappa * weight(1 / kappa) * p
        own = weight((tokens.logprobs - tokens.sampler_logprobs).exp())
    return -tokens.advantages * (own * tokens.logprobs - (expected * live).sum(-1))


def reference_kl(tokens: Tokens, reference_logprobs: Tensor) -> Tensor:
    """Each token's k3 estimate of the KL from the learner to a reference model."""
    difference = (torch.where(tokens.mask, reference_logprobs, 0) - tokens.logprobs).clamp(max=20)
    return difference.expm1() - difference
