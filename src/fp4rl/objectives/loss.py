"""The losses of GRPO, GSPO and CISPO under each correction."""

import math

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.objectives.corrections import (
    centered_scores,
    icepop_weights,
    mean_gaps,
    reference_kl,
    sequence_mask,
    truncated_weights,
)
from fp4rl.objectives.settings import LOSSES, LossSettings
from fp4rl.objectives.statistics import gap_statistics
from fp4rl.objectives.tokens import Tokens, Totals
from fp4rl.objectives.triage import Ramp, gate_weights, repair_penalties

# Far beyond any clip, and keeps exp finite so that a clipped token's zero gradient does not become NaN.
_LOG_RATIO_LIMIT = 60.0


def _sequence_log_ratios(tokens: Tokens) -> Tensor:
    """Each token has its response's mean as its value, and its own log-prob's gradient.

    That is the GSPO paper's token form. It equals the plain one unless a correction weighs a response's tokens apart.
    """
    detached = tokens.logprobs.detach()
    sums = (detached - tokens.old_logprobs).sum(1, keepdim=True)
    return sums / tokens.mask.sum(1, keepdim=True).clamp(min=1) + (tokens.logprobs - detached)


def clipped_losses(tokens: Tokens, settings: LossSettings) -> Tensor:
    """[B, T], by `settings.loss`."""
    require_choice("loss", settings.loss, LOSSES)
    is_by_sequence = settings.loss == "gspo"
    log_ratio = _sequence_log_ratios(tokens) if is_by_sequence else tokens.logprobs - tokens.old_logprobs
    ratio = log_ratio.clamp(max=_LOG_RATIO_LIMIT).exp()
    if settings.loss == "cispo":
        return -tokens.advantages * ratio.detach().clamp(max=settings.cispo_cap) * tokens.logprobs
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(-tokens.advantages * ratio, -tokens.advantages * clipped)


def _by_ratio(ratio: Tensor, kind: str, settings: LossSettings) -> Tensor:
    if kind == "icepop":
        return icepop_weights(ratio, settings.icepop_low, settings.icepop_high)
    return torch.ones_like(ratio) if kind == "none" else truncated_weights(ratio, settings.tis_cap)


def correction_weights(tokens: Tokens, settings: LossSettings) -> Tensor:
    """[B, T], detached: what the correction multiplies each token's loss by. TRIAGE's gate comes on top."""
    kind = settings.correction
    gap = tokens.gap
    if kind == "sequence-mask":
        return sequence_mask(tokens, settings.mask_threshold).expand_as(gap)
    if kind in ("sequence-tis", "geometric-tis"):
        gap = (gap.sum(1, keepdim=True) if kind == "sequence-tis" else mean_gaps(tokens)).expand_as(gap)
    return _by_ratio(gap.exp(), settings.centering_weight if kind == "score-centering" else kind, settings)


def token_emphasis(tokens: Tokens, settings: LossSettings, ramp: Ramp | None = None) -> Tensor:
    """[B, T]: 0 for a masked token, below 1 where TRIAGE's gate damps it, and else 1."""
    evenly = tokens.mask.to(tokens.logprobs.dtype)
    return (
        evenly * gate_weights(tokens, ramp) if settings.correction == "triage" and settings.gate else evenly
    )


def totals_for(mask: Tensor, settings: LossSettings) -> Totals:
    """A constant denominator also counts the responses that are masked whole."""
    totals = Totals.of(mask)
    if settings.reduction == "constant":
        return totals._replace(responses=totals.responses.new_full((), len(mask)))
    return totals


def reduced(losses: Tensor, weights: Tensor, mask: Tensor, settings: LossSettings, totals: Totals) -> Tensor:
    """The reduction that the settings choose. `weights` shift emphasis within a response, not between them."""
    weight_sums = weights.sum(1)
    means = (weights * losses).sum(1) / weight_sums.masked_fill(weight_sums == 0, 1)
    if settings.reduction == "response":
        return means.sum() / totals.responses.clamp(min=1)
    total = (means * mask.sum(1)).sum()
    if settings.reduction == "token":
        return total / totals.tokens.clamp(min=1)
    if settings.reduction_length is None:
        raise UsageError("reduction is 'constant', but that needs reduction_length. Give the length limit.")
    return total / (totals.responses.clamp(min=1) * settings.reduction_length)


def entropy_bonus(entropy: Tensor, mask: Tensor, weight: float, totals: Totals) -> Tensor:
    """As a part of the loss. It is a mean over tokens under every reduction."""
    return -weight * torch.where(mask, entropy, 0).sum() / totals.tokens.clamp(min=1)


def kl_penalty(tokens: Tokens, reference_logprobs: Tensor, settings: LossSettings, totals: Totals) -> Tensor:
    kl = reference_kl(tokens, reference_logprobs)
    return settings.kl_weight * reduced(kl, tokens.mask.to(kl.dtype), tokens.mask, settings, totals)


def policy_loss(
    tokens: Tokens,
    settings: LossSettings,
    totals: Totals | None = None,
    *,
    ramp: Ramp | None = None,
    top_logprobs: tuple[Tensor, Tensor] | None = None,
    reference_logprobs: Tensor | None = None,
) -> Tensor:
    """These tokens' part of the loss. Parts computed with the same `totals` add up to the whole.

    A calibrated gate needs `ramp`, score centering the learner's and the sampler's `top_logprobs`, and a KL
    penalty `reference_logprobs`.
    """
    totals = totals or totals_for(tokens.mask, settings)
    require(not settings.calibrate_gate or ramp is not None, "ramp", ramp, "be given for a calibrated gate")
    if settings.correction == "score-centering":
        if top_logprobs is None:
            raise UsageError("correction is 'score-centering', but that needs top_logprobs from both sides.")
        losses = centered_scores(
            tokens, *top_logprobs, lambda x: _by_ratio(x, settings.centering_weight, settings)
        )
    else:
        losses = clipped_losses(tokens, settings) * correction_weights(tokens, settings)
    loss = reduced(losses, token_emphasis(tokens, settings, ramp), tokens.mask, settings, totals)
    if settings.correction == "triage" and settings.repair_weight:
        segments = totals.repair_segments.clamp(min=1)
        loss = loss + settings.repair_weight * repair_penalties(tokens).sum() / segments
    if settings.kl_weight:
        if reference_logprobs is None:
            raise UsageError(f"kl_weight is {settings.kl_weight}, but that needs reference_logprobs.")
        loss = loss + kl_penalty(tokens, reference_logprobs, settings, totals)
    return loss


@torch.no_grad()
def loss_metrics(
    tokens: Tokens, settings: LossSettings | None = None, ramp: Ramp | None = None
) -> dict[str, float]:
    """The gap's statistics, what TRIAGE's gate and repair do or would do, and the share of weight that is kept."""
    stakes = tokens.advantages.abs() * tokens.mask
    kept = (stakes * correction_weights(tokens, settings or LossSettings())).sum() / stakes.sum()
    statistics = gap_statistics(tokens, ramp)
    if not math.isnan(statistics["gap_mean_abs"]):
        # A ratio with nothing to divide by, such as the asymmetry of a zero gap, is left out.
        statistics = {name: value for name, value in statistics.items() if not math.isnan(value)}
    return statistics | {"kept_weight": float(kept.nan_to_num(1.0))}


def triage_loss(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    old_logprobs: Tensor | None = None,
    *,
    settings: LossSettings | None = None,
    totals: Totals | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """TRIAGE's loss and its metrics. `advantages` is [B]; the other tensors are [B, T].

    `old_logprobs` is the learner before this rollout's first update, and defaults to `logprobs` detached. To
    split an update into micro-batches, pass each one `totals=Totals.of(the whole mask)` and add the losses.
    """
    tokens = Tokens.of(logprobs, sampler_logprobs, advantages, mask, old_logprobs)
    tokens.require_finite()
    return policy_loss(tokens, settings or LossSettings(), totals), loss_metrics(tokens, settings)
