"""Our losses as the custom loss of slime and of Miles. Tested against their convention; Megatron has not run it."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fp4rl.errors import UsageError, require, require_choice
from fp4rl.integrations.sampled_tokens import require_one_advantage_each, sampled_first
from fp4rl.objectives import LossSettings, Tokens
from fp4rl.objectives.loss import clipped_losses, correction_weights, token_emphasis
from fp4rl.objectives.settings import CORRECTION_OPTIONS
from fp4rl.objectives.tokens import REPAIR_SEGMENT
from fp4rl.objectives.triage import repair_penalties

Reducer = Callable[[Tensor], Tensor]
Result = tuple[Tensor, dict[str, Tensor]]

_CUT = "a cut distribution would look like a gap"
_OWN_LOSS = "it belongs to the stock loss, which this one replaces"
_NEUTRAL: dict[str, tuple[object, str]] = {
    "context_parallel_size": (1, "it would cut TRIAGE's segments apart"),
    "use_rollout_logprobs": (False, "it hides the gap, by taking the sampler for the learner"),
    "rollout_top_p": (1, _CUT),
    "rollout_top_k": (-1, _CUT),
    "use_opd": (False, "it gives each token its own advantage, and our losses judge whole responses"),
    **dict.fromkeys(
        ("use_tis", "use_opsm", "use_score_centering", "get_mismatch_metrics"), (False, _OWN_LOSS)
    ),
    **dict.fromkeys(("entropy_coef", "kl_loss_coef"), (0, _OWN_LOSS)),
    **dict.fromkeys(("eps_clip_c", "custom_pg_loss_reducer_function_path"), (None, _OWN_LOSS)),
}


def _settings(args: Namespace) -> LossSettings:
    for name, (neutral, reason) in _NEUTRAL.items():
        value = getattr(args, name, neutral)
        require(value == neutral, f"--{name.replace('_', '-')}", value, f"be {neutral!r}: {reason}")
    require_choice(
        "--advantage-estimator", args.advantage_estimator, ("grpo", "reinforce_plus_plus_baseline")
    )
    ours = getattr(args, "fp4rl", None) or {}
    for key in ours:
        require_choice("a key under fp4rl", key, ("correction", *CORRECTION_OPTIONS))
    correction = ours.get("correction")
    require(correction != "score-centering", "correction", correction, "be another: it needs the top tokens")
    high = args.eps_clip if args.eps_clip_high is None else args.eps_clip_high
    return LossSettings(clip_low=args.eps_clip, clip_high=high, **ours)


def _token_losses(tokens: Tokens, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """The loss, spread so that a response's is the mean over its tokens, and which tokens the gate damps.

    No hook counts a whole update's repair segments, so each token bears its segment's penalty.
    """
    losses = clipped_losses(tokens, settings) * correction_weights(tokens, settings)
    weights = token_emphasis(tokens, settings)
    evenly = tokens.mask.to(losses.dtype)
    losses = losses * weights * evenly.sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-6)
    if settings.correction == "triage":
        penalties = repair_penalties(tokens).repeat_interleave(REPAIR_SEGMENT, dim=1)
        losses = losses + settings.repair_weight * penalties[:, : losses.shape[1]]
    return losses, (weights < evenly).to(losses.dtype)


def _loss(args: Namespace, batch: Mapping[str, Any], logprobs: Sequence[Tensor], reduce: Reducer) -> Result:
    warnings.warn("fp4rl's custom loss has never run in slime, Miles or Megatron", stacklevel=2)
    settings = _settings(args)
    if not batch.get("rollout_log_probs"):
        raise UsageError(
            "the batch has no rollout_log_probs, but the correction needs them. Have the rollout return them."
        )
    # A batch without log_probs had no pass before the update, so the live ones stand in.
    lists = (
        batch["loss_masks"],
        logprobs,
        batch["rollout_log_probs"],
        batch.get("log_probs") or logprobs,
        batch["advantages"],
    )
    padded = [pad_sequence(list(rows), batch_first=True) for rows in lists]
    mask, live, sampled, old, advantages = sampled_first(*padded)
    require_one_advantage_each(advantages, mask, "--advantage-estimator")
    tokens = Tokens.of(live, sampled, advantages[:, :1].sum(1), mask, old)
    tokens.require_finite()
    is_sampled = torch.cat(list(batch["loss_masks"])).bool()

    def reduced(values: Tensor) -> Tensor:
        return reduce(values.new_zeros(len(is_sampled)).masked_scatter(is_sampled, values[mask]))

    losses, gated = _token_losses(tokens, settings)
    loss = reduced(losses)
    return loss, {
        "loss": loss.detach(),
        "gap_mean_abs": reduced(tokens.gap.abs()),
        "gate_share": reduced(gated),
    }


def _sequences(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: batch[name] for name in ("unconcat_tokens", "total_lengths", "response_lengths")}


def slime_loss(
    args: Namespace, batch: Mapping[str, Any], logits: Tensor, sum_of_sample_mean: Reducer
) -> Result:
    """For slime's --custom-loss-function-path."""
    from slime.backends.megatron_utils.loss import get_log_probs_and_entropy

    _, scores = get_log_probs_and_entropy(logits, args=args, **_sequences(batch))
    return _loss(args, batch, scores["log_probs"], sum_of_sample_mean)


def miles_loss(
    args: Namespace, batch: Mapping[str, Any], logits: Tensor, sum_of_sample_mean: Reducer
) -> Result:
    """For Miles's --custom-loss-function-path."""
    from miles.backends.training_utils.loss_hub.logit_processors import get_log_probs_and_entropy

    scores = get_log_probs_and_entropy(
        logits, args=args, max_seq_lens=batch.get("max_seq_lens"), **_sequences(batch)
    )
    return _loss(args, batch, scores["log_probs"], sum_of_sample_mean)
