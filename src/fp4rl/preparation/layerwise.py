"""Forward passes that take many responses through one layer at a time, so that only its weights need be held."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp4rl.backends.memory import free_bytes
from fp4rl.learner.packing import MicroBatch, build_micro_batch, plan_micro_batches
from fp4rl.models import Decoder, Pass
from fp4rl.models.adapters.frozen import resident
from fp4rl.response import Response

_TOKENS_AT_ONCE = 8192


@torch.no_grad()
def _wave(model: Decoder, batches: list[MicroBatch]) -> Iterator[tuple[MicroBatch, Tensor]]:
    # Each batch's last output and its residual stream.
    states: list[tuple[Tensor, Tensor | None]] = [
        (model.enter(batch.inputs, Pass(batch.layout)), None) for batch in batches
    ]
    for layer in model.layers:
        with resident(layer):
            for index, batch in enumerate(batches):
                states[index] = layer(*states[index], Pass(batch.layout))
    for batch, state in zip(batches, states, strict=True):
        yield batch, model.leave(*state)


def pass_by_layer(model: Decoder, responses: Sequence[Response]) -> Iterator[tuple[MicroBatch, Tensor]]:
    """Each micro-batch with the head's inputs, in order. It has no padding, which hooks would take for tokens."""
    plan = plan_micro_batches(responses, range(len(responses)), _TOKENS_AT_ONCE)
    # Two BF16 rows for each token, in a quarter of the free memory.
    size = max(free_bytes(model.device) // 4 // (4 * model.config.width * _TOKENS_AT_ONCE), 1)
    for start in range(0, len(plan), size):
        parts = plan[start : start + size]
        batches = [build_micro_batch(responses, part, 1, _TOKENS_AT_ONCE, model.device) for part in parts]
        yield from _wave(model, batches)
