"""What forward_backward() differentiates: a named loss or a user's function, and the settings' other terms."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from fp4rl.errors import UsageError, require_choice
from fp4rl.learner import Scores
from fp4rl.objectives import Correction, Tokens, loss_metrics, policy_loss
from fp4rl.objectives.corrections import reference_kl
from fp4rl.objectives.loss import entropy_bonus, kl_penalty, reduced, totals_for
from fp4rl.objectives.settings import LOSSES
from fp4rl.policy.batch import Batch
from fp4rl.policy.settings import PolicySettings
from fp4rl.runs.clock import Clock
from fp4rl.tasks.user_code import Importer, failure

CROSS_ENTROPY = "cross_entropy"

TokenLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes logprobs, sampler_logprobs, advantages and mask, as triage_loss does. Returns each token's loss."""


class LossError(UsageError):
    """A loss function has failed. The gradients of its call are dropped."""


class Objective:
    """The loss of one share of a batch. Its parts, one for each chunk of responses, add up to the whole."""

    def __init__(self, loss: str | TokenLoss, settings: PolicySettings, batch: Batch, share: range) -> None:
        self.loss = loss
        self.batch = batch
        self.share = share
        self.is_corrected = not callable(loss) and loss != CROSS_ENTROPY
        changes: dict[str, Any] = {}
        if loss in LOSSES:
            changes["loss"] = loss
        elif self.is_corrected:
            require_choice("loss", loss, [*LOSSES, *get_args(Correction), CROSS_ENTROPY])
            changes["loss"] = "grpo" if settings.loss_is_function else settings.loss
            changes["correction"] = loss
        if settings.reduction == "constant":
            changes["reduction_length"] = settings.reduction_length or batch.length_limit
        self.settings = dataclasses.replace(settings, **changes)
        self.reads_top_tokens = self.is_corrected and self.settings.correction == "score-centering"
        if self.is_corrected:
            self._require_what_the_correction_reads()
        self.totals = totals_for(batch.mask[share.start : share.stop], self.settings)

    def _require_what_the_correction_reads(self) -> None:
        correction = self.settings.correction
        if correction != "none" and not self.batch.is_from_sampler.all():
            raise UsageError(
                f"the correction is {correction!r}, but response {self.batch.is_from_sampler.argmin()} has no "
                f"sampler_logprobs to correct by. Give it some, or use the loss {CROSS_ENTROPY!r} or 'none'."
            )
        if self.reads_top_tokens:
            own = (self.batch.responses[row] for row in self.batch.own(self.share))
            if any(response.top_logprobs is None for response in own):
                raise UsageError(
                    "loss is 'score-centering', but that needs the sampler's likeliest tokens. Sample the responses "
                    "from a Policy with correction='score-centering'."
                )

    def has_gradient(self, row: int) -> bool:
        """A response without one is only scored, which saves its backward pass."""
        if row not in self.share or not self.batch.is_counted[row]:
            return False
        return (
            bool(self.batch.has_advantage[row])
            or callable(self.loss)
            or self.settings.learns_without_advantages
        )

    def part(self, rows: Tensor, logprobs: Tensor) -> Tensor:
        """For some of the batch's rows. `logprobs` are as the learner gives them to a LossFunction."""
        batch = self.batch
        top_logprobs = None
        if logprobs.dim() == 3:
            top_logprobs = (logprobs[..., 1:], batch.sampler_top_logprobs(rows))
            logprobs = logprobs[..., 0]
        tokens = batch.tokens(rows, logprobs)
        reference = batch.reference_logprobs
        if reference is not None:
            reference = reference[rows, : logprobs.shape[1]]
        if self.is_corrected:
            return policy_loss(
                tokens,
                self.settings,
                self.totals,
                ramp=batch.ramp,
                top_logprobs=top_logprobs,
                reference_logprobs=reference,
            )
        if callable(self.loss):
            loss = self._mean(tokens.mask, _token_losses(self.loss, tokens))
        else:
            loss = -(tokens.advantages * tokens.logprobs).sum() / self.totals.tokens
        if reference is not None:
            loss = loss + kl_penalty(tokens, reference, self.settings, self.totals)
        return loss

    def entropy_part(self, rows: Tensor, entropy: Tensor) -> Tensor:
        mask = self.batch.mask[rows, : entropy.shape[1]]
        return entropy_bonus(entropy, mask, self.settings.entropy_weight, self.totals)

    def teacher_part(self, rows: Tensor, divergence: Tensor) -> Tensor:
        mask = self.batch.mask[rows, : divergence.shape[1]]
        return self.settings.teacher_weight * self._mean(mask, divergence)

    def _mean(self, mask: Tensor, losses: Tensor) -> Tensor:
        return reduced(losses, mask.float(), mask, self.settings, self.totals)


def default_loss(settings: PolicySettings) -> str | TokenLoss:
    """The settings' own. A function is imported, and raises LossError if it fails."""
    if not settings.loss_is_function:
        return settings.loss
    function: TokenLoss = Importer().callable("loss", settings.loss)

    def explained(*tensors: Tensor) -> Tensor:
        try:
            return function(*tensors)
        except torch.OutOfMemoryError:
            # The learner starts over with smaller micro-batches.
            raise
        except Exception as error:
            raise LossError(f"the loss {settings.loss} raised {failure(error)}.") from error

    return explained


def try_loss(settings: PolicySettings, device: torch.device) -> None:
    """Calls a loss function on two made-up responses, so that its mistakes show before a model is loaded."""
    function = default_loss(settings)
    if not callable(function):
        return
    mask = torch.tensor([[True, True, True], [True, True, False]], device=device)
    logprobs = torch.full(mask.shape, -1.0, device=device, requires_grad=True)
    advantages = torch.tensor([1.0, -1.0], device=device)
    try:
        with torch.enable_grad():
            _token_losses(function, Tokens.of(logprobs, logprobs, advantages, mask))
    except LossError as error:
        raise LossError(
            f"on a trial batch, {error} Its arguments are logprobs, sampler_logprobs, advantages and mask."
        ) from error


def _token_losses(function: TokenLoss, tokens: Tokens) -> Tensor:
    losses = function(tokens.logprobs, tokens.sampler_logprobs, tokens.advantages[:, 0], tokens.mask)
    if not isinstance(losses, Tensor) or losses.shape != tokens.mask.shape:
        found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise LossError(
            f"the loss function returned {found}, but must return each token's loss, shaped like logprobs: "
            f"{tuple(tokens.mask.shape)}. The mean is taken for you."
        )
    if not losses.requires_grad:
        raise LossError("the loss function's result has no gradient. Compute it from logprobs, with torch.")
    # Whatever the function makes of the padding, NaN included, must not count.
    return torch.where(tokens.mask, losses, 0)


def first_pass_metrics(objective: Objective, scores: Scores) -> dict[str, Any]:
    """Of the whole batch, from all ranks' scores."""
    batch = objective.batch
    tokens = batch.scored_tokens()
    count = sum(response.sampled_count for response in batch.responses)
    clock = Clock(batch.device)
    metrics: dict[str, Any] = {}
    if batch.is_from_sampler.all():
        metrics |= loss_metrics(tokens, objective.settings, batch.ramp)
        metrics |= scores.flip_rates(count)
        if not objective.is_corrected:
            del metrics["kept_weight"]
    metrics["time_statistics"] = clock.elapsed()
    metrics["entropy"] = float(scores.entropy.sum()) / count
    metrics["micro_batches"] = scores.micro_batches
    if scores.divergence is not None:
        metrics["kl_to_teacher"] = float(scores.divergence.sum()) / count
    if batch.reference_logprobs is not None:
        metrics["kl_to_start"] = float(reference_kl(tokens, batch.reference_logprobs).sum()) / count
    return metrics
