"""The KL divergence between a teacher's next-token distribution and a student's, over the whole vocabulary."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

Direction = Literal["forward", "reverse"]
"""`forward` is KL(teacher ‖ student), and `reverse` is KL(student ‖ teacher)."""

_LOGITS_PER_PIECE = 1 << 25


class TeacherRows(NamedTuple):
    """A teacher's logits as its hidden states and its head, so that they are never all held."""

    hidden: Tensor
    head: Callable[[Tensor], Tensor]
    temperature: float
    direction: Direction


def row_pieces(logits: Tensor) -> list[slice]:
    """Each is small enough to be held a few times in FP32."""
    step = max(_LOGITS_PER_PIECE // logits.shape[1], 1)
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _logprob_pieces(
    logits: Tensor, temperature: float, teacher: TeacherRows
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The student's and the teacher's, in FP32. Rows that only pad one of the two heads are left out."""
    theirs = teacher.head(teacher.hidden)
    size = min(logits.shape[1], theirs.shape[1])

    def normalized(raw: Tensor, divisor: float) -> Tensor:
        return (raw if divisor == 1 else raw.float() / divisor).log_softmax(-1, dtype=torch.float32)

    for rows in row_pieces(logits):
        yield (
            rows,
            normalized(logits[rows, :size], temperature),
            normalized(theirs[rows, :size], teacher.temperature),
        )


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).mul_(first.exp()).sum(-1)


class _Divergence(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float, teacher: TeacherRows) -> Tensor:
        ctx.temperature = temperature
        ctx.teacher = teacher
        ctx.save_for_backward(logits)
        pieces = []
        for _, ours, theirs in _logprob_pieces(logits, temperature, teacher):
            pieces.append(_kl(theirs, ours) if teacher.direction == "forward" else _kl(ours, theirs))
        return torch.cat(pieces)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (logits,) = ctx.saved_tensors
        of_logits = torch.zeros_like(logits)
        factors = gradient[:, None] / ctx.temperature
        for rows, ours, theirs in _logprob_pieces(logits, ctx.temperature, ctx.teacher):
            if ctx.teacher.direction == "forward":
                slope = ours.exp_().sub_(theirs.exp_())
            else:
                slope = (ours - theirs).sub_(_kl(ours, theirs)[:, None]).mul_(ours.exp_())
            of_logits[rows, : slope.shape[1]] = slope.mul_(factors[rows])
        return of_logits, None, None


def divergence(logits: Tensor, temperature: float, teacher: TeacherRows) -> Tensor:
    """FP32 [rows], with a gradient for the student's `logits` alone."""
    return _Divergence.apply(logits, temperature, teacher)
