"""What a loss cannot see from one micro-batch: the denominators and the gap of the whole update, on all ranks."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils.metric import AggregationType, Metric

from fp4rl.errors import Fp4rlError, UsageError
from fp4rl.integrations.rollout_file import append_rollouts, logprob_row
from fp4rl.integrations.sampled_tokens import require_one_advantage_each, sampled_first
from fp4rl.integrations.verl.job import NAME, Job
from fp4rl.objectives import GapStatistics, Tokens, Totals

# Those that follow from sums, so that the ranks' parts add up exactly.
_LOGGED = ("gap_mean_abs", "gap_max_abs", "deep_tail_share", "kl_k1", "kl_k3", "gate_share", "repair_share")


class MicroBatch(NamedTuple):
    job: Job
    totals: Totals
    data: Any


MICRO_BATCH: contextvars.ContextVar[MicroBatch] = contextvars.ContextVar("micro_batch")
"""Set while verl's loss runs, which hands a policy loss neither the sampler's log-probs nor all of the counts."""


@contextlib.contextmanager
def _scoring(micro_batch: MicroBatch) -> Iterator[None]:
    token = MICRO_BATCH.set(micro_batch)
    try:
        yield
    finally:
        MICRO_BATCH.reset(token)


def _sampled(data: Any, *fields: str, logprobs: Tensor | None = None) -> list[Tensor]:
    padded = data.select("response_mask", *fields).to_padded_tensor()
    mask = padded["response_mask"]
    live = [] if logprobs is None else [logprobs]
    return sampled_first(mask, *(padded[field] for field in fields), *live)


def tokens_of(data: Any, logprobs: Tensor | None = None) -> Tokens:
    """A response's advantage is its first token's. Without `logprobs`, the learner is as before the update."""
    fields = ("advantages", "rollout_log_probs", "old_log_probs")
    mask, advantages, sampled, old, *live = _sampled(data, *fields, logprobs=logprobs)
    return Tokens.of(live[0] if live else old, sampled, advantages[:, 0], mask, old)


class WholeUpdates:
    """Goes before an engine among a class's bases."""

    engine_config: Any
    get_data_parallel_group: Callable[[], Any]
    get_data_parallel_rank: Callable[[], int]
    is_mp_src_rank_with_outputs: Callable[[], bool]
    _written: tuple[int, frozenset[Any]] = (-1, frozenset())

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        run = super().forward_backward_batch  # type: ignore[misc]
        if forward_only:
            return run(data, loss_function, forward_only)
        job = self.engine_config.job
        tokens = tokens_of(data)
        statistics = self._on_all_ranks(data, tokens)
        totals = Totals(*(torch.tensor(statistics.sums[name]) for name in Totals._fields))

        def loss(model_output: Any, data: Any, dp_group: Any = None) -> Any:
            with _scoring(MicroBatch(job, totals, data)):
                return loss_function(model_output=model_output, data=data, dp_group=dp_group)

        outputs = run(data, loss, forward_only)
        if self.is_mp_src_rank_with_outputs():
            summary = statistics.summary()
            for name in _LOGGED:
                kind = AggregationType.MAX if name == "gap_max_abs" else AggregationType.MEAN
                outputs["metrics"][f"{NAME}/{name}"] = Metric(kind, summary[name])
            if job.rollouts_dir:
                append_rollouts(job.rollouts_dir, self.get_data_parallel_rank(), self._new_rows(data, tokens))
        return outputs

    def _on_all_ranks(self, data: Any, tokens: Tokens) -> GapStatistics:
        """A fault on one rank stops all of them, which would otherwise wait for it."""
        own = GapStatistics()
        fault = None
        group = self.get_data_parallel_group()
        try:
            tokens.require_finite()
            if self.engine_config.job.loss:
                mask, advantages = _sampled(data, "advantages")
                require_one_advantage_each(advantages, mask, "algorithm.adv_estimator")
            own.add(tokens)
        except UsageError as error:
            fault = str(error)
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, (fault, dict(own.sums), own.largest), group)
        whole = GapStatistics()
        for fault, sums, largest in parts:
            if fault:
                raise Fp4rlError(fault)
            whole.largest = max(whole.largest, largest)
            for name, value in sums.items():
                whole.sums[name] += value
        return whole

    def _new_rows(self, data: Any, tokens: Tokens) -> Iterator[dict[str, Any]]:
        """Each response once, however many epochs learn from it."""
        columns = [data[field].unbind() for field in ("prompts", "responses", "response_mask")]
        steps, sessions = ([int(value) for value in data[field]] for field in ("global_steps", "session_id"))
        groups = list(data["uid"])
        step = max(steps)
        keys = set()
        earlier = self._written[1] if step == self._written[0] else frozenset()
        for row, (prompt, response, mask) in enumerate(zip(*columns, strict=True)):
            key = (groups[row], sessions[row], len(prompt))
            if mask.any() and key not in earlier:
                keys.add(key)
                ids = {"prompt_ids": prompt.tolist(), "token_ids": response[mask.bool()].tolist()}
                yield {"step": steps[row], **ids, **logprob_row(tokens, row)}
        self._written = (step, earlier | keys)
