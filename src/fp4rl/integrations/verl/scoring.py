"""verl's nested batches through our learner, which plans its own micro-batches."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.metric import AggregationType, Metric

from fp4rl.learner import Learner
from fp4rl.policy import Policy
from fp4rl.policy.ranks.world import World
from fp4rl.response import Response

_READ_BY_LOSSES = (
    *("prompts", "responses", "response_mask", "advantages", "rollout_is_weights"),
    *("rollout_log_probs", "old_log_probs", "ref_log_prob", "global_batch_size"),
)


def _nested(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def _by_position(response: Response, values: Tensor) -> Tensor:
    """verl has a value for every position of a sequence, each one place before its token."""
    values = values[: response.sampled_count]
    if response.loss_mask is not None:
        places = torch.from_numpy(response.loss_mask.nonzero()[0]).to(values.device)
        values = values.new_zeros(len(response)).index_copy(0, places, values)
    return F.pad(values, (len(response.prompt_ids) - 1, 1))


def _pooled(logged: Sequence[tuple[str, Any]], world: World) -> dict[str, Metric]:
    """One value each, the same on all ranks: verl expects as many from every rank, but our chunks differ."""
    own = [
        (name, part.aggregation.value, part.values) if isinstance(part, Metric) else (name, "mean", [part])
        for name, part in logged
    ]
    pooled: dict[str, Metric] = {}
    for name, kind, values in (part for parts in world.each(lambda: own) for part in parts):
        share = 1 / world.size if kind == AggregationType.SUM.value else 1
        pooled.setdefault(name, Metric(kind)).extend([value * share for value in values])
    return {name: Metric(metric.aggregation, float(metric.aggregate())) for name, metric in pooled.items()}


class Scoring:
    def __init__(self, data: Any) -> None:
        self.data = data
        self.responses = []
        columns = (data[field].cpu().unbind() for field in ("prompts", "responses", "response_mask"))
        for prompt, ids, mask in zip(*columns, strict=True):
            sampled = None if mask.all() else mask.bool().numpy()
            self.responses.append(Response(tuple(prompt.tolist()), ids.numpy(), loss_mask=sampled))

    def _by_prompt(self, rows: Sequence[int]) -> list[int]:
        """verl has shuffled the groups. Side by side, their responses share the work on their prompt."""
        return sorted(rows, key=lambda row: self.responses[row].prompt_ids)

    def score(self, learner: Learner) -> dict[str, Tensor]:
        """Tokens that were not sampled get zeros."""
        rows = self._by_prompt(range(len(self.responses)))
        scores = learner.run([self.responses[row] for row in rows])
        unsorted = torch.tensor(rows).argsort()
        return {
            name: _nested(list(map(_by_position, self.responses, values.cpu()[unsorted])))
            for name, values in (("log_probs", scores.logprobs), ("entropy", scores.entropy))
        }

    def learn(
        self, policy: Policy, loss_function: Any, rows: Sequence[int], temperature: float
    ) -> tuple[float, dict[str, Metric]]:
        """Adds the gradient of verl's loss on these rows. Returns the loss and its metrics in verl's scale."""
        rows = self._by_prompt(rows)
        world = policy.world
        device = policy.model.device
        data = self.data.select(*_READ_BY_LOSSES, strict=False)
        own_tokens = sum(response.sampled_count for response in self.responses)
        tokens = int(world.sum(torch.tensor([own_tokens], device=device), "control"))
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=tokens, dp_size=world.size)
        logged: list[tuple[str, Any]] = []

        def part(indices: Tensor, logprobs: Tensor) -> Tensor:
            chosen = [rows[index] for index in indices.tolist()]
            output = _nested(
                [_by_position(self.responses[r], v) for r, v in zip(chosen, logprobs, strict=True)]
            )
            chunk = tensordict_utils.index_select_tensor_dict(data, chosen).to(device)
            loss, metrics = loss_function(model_output={"log_probs": output}, data=chunk)
            logged.extend(metrics.items())
            # verl averages the ranks' gradients, and we add them.
            return loss / world.size

        scores = policy.accumulate([self.responses[row] for row in rows], part, temperature)
        return float(scores.loss) * world.size, _pooled(logged, world)
