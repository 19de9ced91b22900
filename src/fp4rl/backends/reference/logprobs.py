"""Log-probabilities and sampling, in FP64."""

import torch
from torch import Tensor

from fp4rl.backends.records import Temperature, TokenScores, by_row


def _softmax(logits: Tensor, temperature: Temperature) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled logits less their maximum, their exponentials, and that maximum."""
    temperature = by_row(temperature, logits)
    top = logits.amax(-1, keepdim=True).double() / temperature
    shifted = logits.double().div_(temperature).sub_(top)
    return shifted, shifted.exp(), top[:, 0]


def _logprobs(shifted: Tensor, total: Tensor, tokens: Tensor) -> Tensor:
    logprobs = shifted.gather(1, tokens[:, None])[:, 0] - total.log()
    # Near zero FP32 is fine enough to show FP64's own rounding error, so snap to a grid far above it.
    return (logprobs * 2.0**28).round_().mul_(2.0**-28).float()


def score(logits: Tensor, tokens: Tensor, temperature: Temperature) -> TokenScores:
    shifted, weights, top = _softmax(logits, temperature)
    total = weights.sum(-1)
    entropy = total.log() - weights.mul_(shifted).nansum(-1) / total
    return TokenScores(_logprobs(shifted, total, tokens), (top + total.log()).float(), entropy.float())


def sample(logits: Tensor, uniforms: Tensor, temperature: Temperature) -> tuple[Tensor, Tensor]:
    shifted, weights, _ = _softmax(logits, temperature)
    total = weights.sum(-1)
    cumulative = weights.cumsum_(-1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = drawn[:, 0].clamp_(max=logits.shape[1] - 1)
    return tokens, _logprobs(shifted, total, tokens)


def logits_gradient(
    logits: Tensor, tokens: Tensor, log_normalizer: Tensor, gradient: Tensor, temperature: float
) -> Tensor:
    probabilities = logits.float().div_(temperature).sub_(log_normalizer[:, None]).exp_()
    probabilities[torch.arange(len(tokens), device=tokens.device), tokens] -= 1
    return probabilities.mul_(gradient[:, None] / -temperature).bfloat16()
