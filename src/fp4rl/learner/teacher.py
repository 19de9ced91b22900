"""A second model that the learner's whole distribution is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4rl.learner.packing import MicroBatch
from fp4rl.models import Decoder, Pass
from fp4rl.nn.divergence import Direction, TeacherRows


@dataclass(frozen=True)
class Teacher:
    model: Decoder
    direction: Direction = "forward"
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """Takes some responses' indices [b] and their tokens' divergences [b, t]. Its result is added to their loss."""

    @torch.no_grad()
    def rows(self, batch: MicroBatch, temperature: float) -> TeacherRows:
        # Ids beyond the teacher's embedding only pad the student's, and stand for no text.
        inputs = batch.inputs.clamp(max=self.model.config.vocabulary - 1)
        hidden = self.model(inputs, Pass(batch.layout))
        scaled = self.model.effective_temperature(temperature)
        return TeacherRows(hidden, self.model.head.logits, scaled, self.direction)
