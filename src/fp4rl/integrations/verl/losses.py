"""Our corrections as verl's policy losses."""

from typing import Any

from torch import Tensor
from verl.trainer.ppo.core_algos import register_policy_loss

from fp4rl.errors import UsageError
from fp4rl.integrations.verl.job import LOSS_MODES
from fp4rl.integrations.verl.updates import MICRO_BATCH, tokens_of
from fp4rl.objectives import policy_loss


def corrected_loss(log_prob: Tensor, config: Any, **_: Any) -> tuple[Tensor, dict[str, Any]]:
    """A micro-batch's part of the update's loss, times the number of ranks, whose gradients verl averages."""
    micro_batch = MICRO_BATCH.get(None)
    if micro_batch is None or micro_batch.job.loss is None:
        raise UsageError(
            f"loss_mode is {config.policy_loss.loss_mode!r}, but that needs the sampler's log-probs and the whole "
            f"update's counts. Add hydra.searchpath=[pkg://{__package__}] and +fp4rl=loss."
        )
    loss = policy_loss(tokens_of(micro_batch.data, log_prob), micro_batch.job.loss, micro_batch.totals)
    return loss * config.global_batch_info["dp_size"], {}


for _mode in LOSS_MODES:
    register_policy_loss(_mode)(corrected_loss)
