"""How far quantization moves a model from its BF16 self, and which layers do most of that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4rl.backends import Dispatch
from fp4rl.learner import Learner, Recording, Teacher
from fp4rl.learner.memory import CPU_TOKENS
from fp4rl.learner.packing import build_micro_batch, plan_micro_batches
from fp4rl.models import Decoder, ModelConfig, Pass
from fp4rl.models.files.naming import projection_names
from fp4rl.models.network.hooks import observing_projections
from fp4rl.nn import QuantizedLayer
from fp4rl.recipes import Recipe, get_recipe
from fp4rl.response import Response

_KL_ROWS = 128
_BACKWARD_TOKENS = 1024


@torch.no_grad()
def head_inputs(model: Decoder, responses: Sequence[Response]) -> list[Tensor]:
    """For each response, the hidden states [tokens, width] that predict its tokens."""
    states = []
    for groups in plan_micro_batches(responses, range(len(responses)), CPU_TOKENS):
        batch = build_micro_batch(responses, groups, model.backend.row_multiple, CPU_TOKENS, model.device)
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


def mean_kl(
    reference: Decoder | Recording,
    model: Decoder,
    responses: Sequence[Response],
    micro_batch_tokens: int | None = None,
) -> float:
    """KL(reference ‖ model) over the whole vocabulary, as a mean over the responses' tokens."""
    scores = Learner(model, micro_batch_tokens=micro_batch_tokens).run(responses, teacher=Teacher(reference))
    assert scores.divergence is not None
    return float(scores.divergence.sum()) / sum(response.sampled_count for response in responses)


def sparing_recipe(
    recipe: Recipe, config: ModelConfig, layers: Sequence[str], replacement: str
) -> tuple[Recipe, dict[str, Any]]:
    """`recipe` with `replacement` in those layers, and the same as a --config file holds it."""
    parts = (part for name in layers for part in projection_names(config, name))
    overrides = {part.removeprefix("model."): replacement for part in parts}
    written = {"base": recipe.name, "overrides": overrides | {p: r.name for p, r in recipe.overrides}}
    return get_recipe({"base": recipe, "overrides": overrides | dict(recipe.overrides)}), written


def layer_harm(reference: Decoder, quantized: Decoder, responses: Sequence[Response]) -> dict[str, float]:
    """A second-order estimate of the KL a token that each quantized layer causes alone, largest first.

    A layer's error is weighed by the log-probs' gradient at its output, so one backward pass serves all layers.
    `responses` must be the BF16 `reference`'s own samples.
    """
    twins = dict(quantized.quantized_layers())
    harms: dict[str, float] = defaultdict(float)

    def observe(
        name: str, layer: QuantizedLayer, x: Tensor, dispatch: Dispatch | None, output: Tensor
    ) -> None:
        twin = twins[name]
        exact = output.detach()
        if layer.low_rank:
            exact = layer.project(layer.quantize_input(x), dispatch=dispatch)
        error = twin.project(twin.quantize_input(x), dispatch=dispatch) - exact

        def weigh(gradient: Tensor) -> None:
            harms[name] += float((gradient.float() * error.float()).sum(-1).square().sum()) / 2

        output.requires_grad_().register_hook(weigh)

    with observing_projections(reference, observe):
        learner = Learner(reference, micro_batch_tokens=_BACKWARD_TOKENS, recompute="none")
        learner.run(responses, lambda _, logprobs: logprobs.sum())
    reference.zero_grad()
    tokens = sum(map(len, responses))
    ranked = sorted(harms.items(), key=lambda entry: -entry[1])
    return {name: harm / tokens for name, harm in ranked if harm > 0}
