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


class Wave:
    """Micro-batches on their way through the layers. They have no padding, which hooks would take for tokens."""

    @torch.no_grad()
    def __init__(self, model: Decoder, batches: list[MicroBatch]) -> None:
        self.batches = batches
        self.states: list[tuple[Tensor, Tensor | None]] = [
            (model.enter(batch.inputs, Pass(batch.layout)), None) for batch in batches
        ]
        """Each batch's last output and its residual stream."""

    @torch.no_grad()
    def pass_through(self, layer: torch.nn.Module) -> None:
        with resident(layer):
            for index, batch in enumerate(self.batches):
                self.states[index] = layer(*self.states[index], Pass(batch.layout))


def waves(model: Decoder, responses: Sequence[Response]) -> Iterator[Wave]:
    """The responses in order, in waves that each fit into a quarter of the free memory."""
    plan = plan_micro_batches(responses, range(len(responses)), _TOKENS_AT_ONCE)
    # Two BF16 rows for each token.
    batch_bytes = 4 * model.config.width * _TOKENS_AT_ONCE
    size = max(free_bytes(model.device) // 4 // batch_bytes, 1)
    for start in range(0, len(plan), size):
        parts = plan[start : start + size]
        yield Wave(
            model, [build_micro_batch(responses, part, 1, _TOKENS_AT_ONCE, model.device) for part in parts]
        )


@torch.no_grad()
def pass_by_layer(model: Decoder, responses: Sequence[Response]) -> Iterator[tuple[MicroBatch, Tensor]]:
    """Each micro-batch with the head's inputs, in order."""
    for wave in waves(model, responses):
        for layer in model.layers:
            wave.pass_through(layer)
        for batch, state in zip(wave.batches, wave.states, strict=True):
            yield batch, model.leave(*state)
        wave.states.clear()
