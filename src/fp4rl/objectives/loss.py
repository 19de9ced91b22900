"""GRPO's clipped loss under each correction."""

import torch
from torch import Tensor

from fp4rl.objectives.settings import LossSettings
from fp4rl.objectives.tokens import Tokens, Totals
from fp4rl.objectives.triage import gate_weights, repair_penalties

# Far beyond any clip, and keeps exp finite so that a clipped token's zero gradient does not become NaN.
_LOG_RATIO_LIMIT = 60.0


def _clipped_losses(tokens: Tokens, settings: LossSettings) -> Tensor:
    ratio = (tokens.logprobs - tokens.old_logprobs).clamp(max=_LOG_RATIO_LIMIT).exp()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return torch.maximum(-tokens.advantages * ratio, -tokens.advantages * clipped)


def policy_loss(tokens: Tokens, settings: LossSettings, totals: Totals | None = None) -> Tensor:
    """These tokens' part of the loss. Parts computed with the same `totals` add up to the whole."""
    totals = totals or Totals.of(tokens.mask)
    losses = _clipped_losses(tokens, settings)
    if settings.correction != "none":
        losses = losses * tokens.gap.exp().clamp(max=settings.tis_cap)
    is_triage = settings.correction == "triage"
    weights = (
        tokens.mask * gate_weights(tokens) if is_triage and settings.gate else tokens.mask.to(losses.dtype)
    )
    weight_sums = weights.sum(1)
    means = (weights * losses).sum(1) / weight_sums.masked_fill(weight_sums == 0, 1)
    if settings.reduction == "response":
        loss = means.sum() / totals.responses.clamp(min=1)
    else:
        loss = (means * tokens.mask.sum(1)).sum() / totals.tokens.clamp(min=1)
    if is_triage and settings.repair_weight:
        loss = loss + settings.repair_weight * repair_penalties(tokens).sum() / totals.repair_segments.clamp(
            min=1
        )
    return loss


@torch.no_grad()
def loss_metrics(tokens: Tokens) -> dict[str, float]:
    """The gap's size, and what TRIAGE's gate and repair do, or would do under another correction."""
    totals, size, penalties = Totals.of(tokens.mask), tokens.gap.abs(), repair_penalties(tokens)
    count, segments = totals.tokens.clamp(min=1), totals.repair_segments.clamp(min=1)
    metrics = {
        "gap_mean_abs": size.sum() / count,
        "gap_max_abs": size.max() if size.numel() else size.sum(),
        "gate_share": (gate_weights(tokens) < 1).sum() / count,
        "repair_share": (penalties > 0).sum() / segments,
        "repair_loss": penalties.sum() / segments,
    }
    return dict(
        zip(metrics, torch.stack([value.double() for value in metrics.values()]).tolist(), strict=True)
    )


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
    return policy_loss(tokens, settings or LossSettings(), totals), loss_metrics(tokens)
