"""A second model that the learner's whole distribution is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4rl.backends.layout import to_device
from fp4rl.learner.packing import MicroBatch
from fp4rl.models import Decoder, Pass
from fp4rl.nn.divergence import Direction, TeacherRows
from fp4rl.response import Response


class Recording(NamedTuple):
    """A model's log-probs over the whole vocabulary, kept as the head's inputs that they follow from."""

    model: Decoder
    """Any decoder with the same head."""
    states: Callable[[Response], Tensor]
    """BF16 [tokens, width], on the host."""

    def hidden(self, batch: MicroBatch) -> Tensor:
        rows = torch.zeros(batch.layout.rows, self.model.config.width, dtype=torch.bfloat16)
        for response, place in zip(batch.responses, batch.layout.continuations, strict=True):
            rows[place.start : place.start + place.length] = self.states(response)
        return to_device(rows, self.model.device)


@dataclass(frozen=True)
class Teacher:
    model: Decoder | Recording
    direction: Direction = "forward"
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes some responses' indices [b] and their tokens' divergences [b, t]. Its result is added to their loss."""

    @torch.no_grad()
    def rows(self, batch: MicroBatch, temperature: float) -> TeacherRows:
        if isinstance(self.model, Recording):
            model = self.model.model
            hidden = self.model.hidden(batch)
        else:
            model = self.model
            # Ids beyond the teacher's embedding only pad the student's, and stand for no text.
            inputs = batch.inputs.clamp(max=model.config.vocabulary - 1)
            hidden = model(inputs, Pass(batch.layout))
        divisor = model.effective_temperature(temperature)
        return TeacherRows(hidden, model.head.logits, divisor, self.direction)
