"""How far quantization moves a model from its BF16 self, and which layers do most of that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp4rl.backends import Dispatch
from fp4rl.learner import Learner
from fp4rl.learner.memory import CPU_TOKENS
from fp4rl.learner.packing import build_micro_batch, plan_micro_batches
from fp4rl.models import Decoder, Pass
from fp4rl.models.watching import InputWatcher
from fp4rl.nn import QuantizedLayer
from fp4rl.runs import Response

_KL_ROWS = 128
_BACKWARD_TOKENS = 1024


@torch.no_grad()
def head_inputs(model: Decoder, responses: Sequence[Response]) -> list[Tensor]:
    """For each response, the hidden states [tokens, width] that predict its tokens."""
    states = []
    for families in plan_micro_batches(responses, range(len(responses)), CPU_TOKENS):
        batch = build_micro_batch(responses, families, model.backend.row_multiple, CPU_TOKENS, model.device)
        hidden = model(batch.inputs, Pass(batch.layout))
        states += [
            hidden[part.start : part.start + part.length].clone() for part in batch.layout.continuations
        ]
    return states


def kl_sums(model: Decoder, reference: Sequence[Tensor], other: Sequence[Tensor]) -> list[float]:
    """For each response, KL(reference ‖ other) over the whole vocabulary, summed over its tokens.

    No recipe quantizes the head, so one model's serves both.
    """

    def logprobs(hidden: Tensor) -> Iterator[Tensor]:
        for rows in hidden.split(_KL_ROWS):
            yield (model.head.logits(rows).float() / model.effective_temperature(1.0)).log_softmax(-1)

    return [
        sum(float((p.exp() * (p - q)).sum()) for p, q in zip(logprobs(ours), logprobs(theirs), strict=True))
        for ours, theirs in zip(reference, other, strict=True)
    ]


class _ErrorWatcher(InputWatcher):
    """Weighs each layer's quantization error by the gradient of the log-probs at the layer's output."""

    def __init__(self, reference: Decoder, quantized: Decoder) -> None:
        super().__init__(reference, self._note_quantized_output)
        self._twins = dict(quantized.quantized_layers())
        self._pending: tuple[str, Tensor] | None = None
        self.harm: dict[str, float] = defaultdict(float)

    def _note_quantized_output(
        self, name: str, _: QuantizedLayer, x: Tensor, dispatch: Dispatch | None
    ) -> None:
        twin = self._twins[name]
        self._pending = name, twin.project(twin.quantize_input(x), dispatch=dispatch)

    def watch(self, output: Tensor) -> Tensor:
        if self._pending is not None:
            (name, quantized), self._pending = self._pending, None
            error = quantized - output.detach()
            output.requires_grad_().register_hook(lambda gradient: self._weigh(name, gradient, error))
        return output

    def _weigh(self, name: str, gradient: Tensor, error: Tensor) -> None:
        self.harm[name] += float((gradient.float() * error.float()).sum(-1).square().sum()) / 2


def layer_harm(reference: Decoder, quantized: Decoder, responses: Sequence[Response]) -> dict[str, float]:
    """A second-order estimate of the KL a token that each quantized layer causes alone, largest first.

    One forward and backward pass serves all layers. `responses` must be the BF16 `reference`'s own samples.
    """
    watcher = _ErrorWatcher(reference, quantized)
    layers = [layer for _, layer in reference.quantized_layers()]
    for layer in layers:
        # project() is no forward(), so torch's hooks would not see it.
        layer.project = lambda *args, inner=layer.project, **options: watcher.watch(inner(*args, **options))  # type: ignore[method-assign]
    try:
        with watcher.attached():
            Learner(reference, micro_batch_tokens=_BACKWARD_TOKENS, recompute="none").run(
                responses, lambda _, logprobs: logprobs.sum()
            )
    finally:
        for layer in layers:
            del layer.project
        reference.zero_grad()
    tokens = sum(map(len, responses))
    ranked = sorted(watcher.harm.items(), key=lambda entry: -entry[1])
    return {name: harm / tokens for name, harm in ranked if harm > 0}
